"""Seeded calls, and what each must return."""

import random
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

import plait
from plait.language.collectives import COLLECTIVES

P2P = ("sendrecv", "send and recv")
ROOTED = ("reduce", "broadcast", "gather", "scatter")
REDUCING = ("all_reduce", "reduce", "reduce_scatter")
OPERATORS = {"sum": np.add, "max": np.maximum, "min": np.minimum}
TYPES = ("float32", "int32", "float64")

_LONGEST = 600_000  # Elements of a whole array.
_OFFSETS = 1 << 16
# A rank's input is a stretch of this, which begins at a place that depends on the rank and the
# call. Any sum of them is exact in float32, in whatever order.
_NOISE = np.random.default_rng(0).integers(1 << 20, size=_LONGEST + _OFFSETS + 64)
_TABLES = {dtype: _NOISE.astype(dtype) for dtype in TYPES}
_UNWRITTEN = -1


@dataclass(frozen=True)
class Call:
    label: str
    name: str
    algorithm: str | None
    root: int  # For p2p, how many ranks on it goes.
    op: str
    dtype: str
    block: int
    in_place: bool
    shared: bool
    async_op: bool

    def input_of(self, rank, size):
        length = self.block * (1 if self.name in ("all_gather", "gather") else size)
        start = random.Random(f"{self.label} {rank}").randrange(_OFFSETS)
        return _TABLES[self.dtype][start : start + length]

    def result_of(self, rank, size):
        """None where the rank gets nothing."""
        if self.name == "barrier" or (self.name in ("reduce", "gather") and rank != self.root):
            return None
        inputs = [self.input_of(peer, size) for peer in range(size)]
        if self.name in ("reduce_scatter", "scatter", "all_to_all"):
            inputs = [x[rank * self.block : (rank + 1) * self.block] for x in inputs]
        if self.name in REDUCING:
            return reduce(OPERATORS[self.op], inputs)
        if self.name in P2P:
            return inputs[rank - self.root]
        return inputs[self.root] if self.name in ("broadcast", "scatter") else np.hstack(inputs)


def repertoire(seed):
    """The kinds of call of a round. They are few, since planning one costs more than all else."""
    dice, kinds = random.Random(f"{seed} repertoire"), []
    for name in ["all_reduce", *dice.sample(sorted(COLLECTIVES), 2)]:
        algorithm = dice.choice([None, *plait.algorithms.names(name)])
        kinds += [(name, algorithm, dice.randrange(60))] * 2
    return [*kinds, ("barrier", None, 0), (dice.choice(P2P), None, dice.randrange(60))]


def choose(kinds, label, size):
    dice = random.Random(label)
    name, algorithm, root = dice.choice(kinds)
    longest = dice.choices([0, 60, 6000, 60_000, _LONGEST], [1, 4, 4, 4, 2])[0]
    return Call(
        label,
        name,
        algorithm,
        (dice.randrange(size) if name in P2P else root) % size,
        dice.choice(["sum", *OPERATORS]),
        dice.choice(TYPES),
        dice.randint(0, longest // size),
        in_place=dice.random() < 0.5,
        shared=dice.random() < 0.3,
        async_op=dice.random() < 0.3,
    )


def distort(call, size):
    """A collective that differs from `call` in one way."""
    others = [replace(call, name="barrier" if call.name != "barrier" else "all_reduce")]
    if call.name != "barrier":
        others.append(replace(call, block=call.block + 1))
        others.append(replace(call, dtype="int32" if call.dtype != "int32" else "float32"))
    if call.name in REDUCING:
        others.append(replace(call, op="max" if call.op != "max" else "sum"))
    if call.name in ROOTED:
        others += [replace(call, root=(call.root + 1) % size)] * 2
    return random.Random(f"{call.label} distorted").choice(others)


class Attempt:
    """One rank's arrays for a call. `complain` hears of whatever is wrong with them."""

    def __init__(self, comm, call, complain):
        self.call, self._comm, self._complain, self._works = call, comm, complain, []
        self.is_started = False
        self._input = call.input_of(comm.rank, comm.size)
        self._expected = call.result_of(comm.rank, comm.size)
        self._x, self._out = self._array(self._input.size, self._input), None
        self._in_place = call.in_place and call.name in ("all_reduce", "reduce", "broadcast")
        if self._expected is not None and self._in_place:
            self._out = self._x
        elif self._expected is not None:
            self._out = self._array(self._expected.size, _UNWRITTEN)

    def start(self):
        call, comm = self.call, self._comm
        if call.name in P2P:
            started = self._post((comm.rank + call.root) % comm.size)
        elif call.name == "barrier":
            started = comm.barrier(async_op=call.async_op)
        else:
            options = {"algorithm": call.algorithm, "async_op": call.async_op}
            if call.name in ROOTED:
                options["root"] = call.root
            if call.name in REDUCING:
                options["op"] = call.op
            if not self._in_place:
                options["out"] = self._out
            started = getattr(comm, call.name)(self._x, **options)
        if call.async_op:
            self._works.append(started)
        self.is_started = True

    def finish(self):
        for work in self._works:
            work.wait()
        if self._expected is not None:
            self._compare("result", self._out, self._expected)
        self.check_input()

    def check_input(self):
        """This must hold after a failure too."""
        if self._x is not self._out:
            self._compare("input", self._x, self._input)

    def _post(self, to):
        call, comm = self.call, self._comm
        source, tag = (comm.rank - call.root) % comm.size, call.block % 3
        if call.name == "sendrecv":
            return comm.sendrecv(self._x, to, self._out, source, tag, async_op=call.async_op)
        self._works.append(comm.recv(self._out, source, tag, async_op=True))
        return comm.send(self._x, to, tag, async_op=call.async_op)

    def _array(self, length, values):
        array = (self._comm if self.call.shared else np).empty(length, self.call.dtype)
        array[:] = values
        return array

    def _compare(self, role, found, expected):
        if not np.array_equal(found, expected):
            wrong = np.flatnonzero(found != expected)
            first = f"element {wrong[0]} is {found[wrong[0]]} and not {expected[wrong[0]]}"
            self._complain(role, f"{wrong.size} of {found.size} wrong, {first}, in {self.call}")
