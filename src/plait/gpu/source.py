"""Writes one rank's plan as the source of a Triton kernel. It knows steps, and no algorithm.

The grid is channels by lanes. A channel is a copy of the whole plan with connections and scratch
of its own, so the proof holds for each, and the channels take the slices of a chunk in turns.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import NamedTuple

from plait.compiler.plan import BoundStep, Operand, Plan, Precision, Protocol, Where
from plait.gpu import layout

_TYPES = {
    **{name: name for name in ("float16", "bfloat16", "float32", "float64")},
    **{f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "bool": "int1",
    "complex32": "float16",
    "complex64": "float32",
    "complex128": "float64",
}
_ON_BOOLEANS = {"sum": "bor", "max": "bor", "prod": "band", "min": "band"}


class Arithmetic(NamedTuple):
    """In the words of plait.gpu.steps.arithmetic."""

    type: str
    op: str
    averages: bool


def find_arithmetic(type_name: str, op: str) -> Arithmetic | None:
    """For an operator that the type has. None if only the host can compute it."""
    kind = _TYPES.get(type_name)
    if not kind or (op == "avg" and "int" in kind) or (op == "prod" and "complex" in type_name):
        return None
    if type_name == "bool":
        op = _ON_BOOLEANS.get(op, op)
    return Arithmetic(kind, "sum" if op == "avg" else op, op == "avg")


class Lengths(Enum):
    """How a kernel learns the lengths of the blocks."""

    EVEN = 0  # One argument.
    COUNTED = 1  # An argument for each rank, or with private lengths for each rank and side.
    ROUTED = 2  # From the table and the peers.


class Form(NamedTuple):
    """All that a kernel's text depends on."""

    plan: Plan
    ranks: int
    wire_channels: int  # The schedule's, of which each channel needs its own.
    arithmetic: Arithmetic | None
    lengths: Lengths


def kernel_source(form: Form) -> str:
    """A module that defines `kernel`. Its arguments are all 64-bit integers."""
    return _Writer(form).module()


def chunk_unit(plan: Plan) -> int:
    """As in the engine, so that a schedule gives the same bits on both."""
    return 64 if plan.precision is Precision.exact else 128


class _Writer:
    def __init__(self, form: Form) -> None:
        self._form, self._plan = form, form.plan
        self._ll = form.plan.protocol is Protocol.ll
        self._routed = form.lengths is Lengths.ROUTED
        self._lines: list[str] = []
        self._depth = 0

    def module(self) -> str:
        plan, ranks = self._plan, self._form.ranks
        self._put(f"# {_comment(plan.name)}: rank {plan.rank} of {ranks}")
        self._put("import triton", "import triton.language as tl", "")
        self._put(
            "from plait.gpu.steps import arithmetic, ll, memory, narrow, places, routing, wires"
        )
        self._put("", f"LL = tl.constexpr({self._ll})", f"SLICE = tl.constexpr({plan.slice_bytes})")
        if (arithmetic := self._form.arithmetic) and (plan.reduces or plan.precision):
            self._put(f"TYPE = tl.constexpr(tl.{arithmetic.type})")
            self._put(f"OP = tl.constexpr({arithmetic.op!r})")
        if plan.precision:
            self._put(f"PRECISION = tl.constexpr({plan.precision.name!r})")
        memories = [f"rank_{rank}" for rank in range(ranks)]
        parameters = ["stamp", "input", "output", "turns", "board", *memories, *self._lengths()]
        self._put("", "", "@triton.jit")
        with self._within(f"def kernel({', '.join(parameters)})"):
            self._prologue()
            for number, lane in enumerate(plan.lanes):
                with self._within(f"{'el' * bool(number)}if lane == {number}"):
                    self._lane(number, lane)
        return "\n".join(self._lines) + "\n"

    def _put(self, *lines: str) -> None:
        self._lines += ["    " * self._depth * bool(line) + line for line in lines]

    @contextmanager
    def _within(self, header: str | None) -> Iterator[None]:
        if header:
            self._put(f"{header}:")
        self._depth += bool(header)
        yield
        self._depth -= bool(header)

    def _lengths(self) -> list[str]:
        if self._form.lengths is not Lengths.COUNTED:
            return [] if self._routed else ["length"]
        sides = (0, 1) if self._plan.private_lengths else (0,)
        return [self._length(side, block) for side in sides for block in range(self._form.ranks)]

    def _length(self, side: int, block: int) -> str:
        if self._form.lengths is Lengths.EVEN:
            return "length"
        kind = ("input_", "output_")[side] if self._plan.private_lengths else ""
        return f"{kind}length_{block}"

    def _prologue(self) -> None:
        plan, own = self._plan, f"rank_{self._plan.rank}"
        self._put(
            "channel, channels, lane = tl.program_id(0), tl.num_programs(0), tl.program_id(1)",
            "call = wires.begin(stamp, board, lane * channels + channel)",
            f"cut = channel, channels, {plan.parts}, {chunk_unit(plan)}, SLICE",
        )
        if plan.scratch_chunks:
            start = f"{own} + {layout.SCRATCH_AT}"
            self._put(f"scratch = {start} + channel * {plan.scratch_chunks} * SLICE")
        if self._routed:
            self._put(f"table = {own}")

    def _lane(self, number: int, lane: tuple[BoundStep, ...]) -> None:
        steps = [(index, step) for index, step in enumerate(lane) if step.sources]
        if not steps:
            return self._put("pass")
        for _, step in steps:
            if step.action or step.after:
                raise ValueError(f"a kernel runs no loans, and no lane waits for another: {step}")
        senders = list(dict.fromkeys(w for _, step in steps for w in _wires(step.targets)))
        receivers = list(dict.fromkeys(w for _, step in steps for w in _wires(step.sources)))
        self._put(f"ok, turn = wires.enter(call, rank_{self._plan.rank}), channel * 0")
        self._open(senders, receivers, [step for _, step in steps])
        with self._within("while ok & (turn < turns)"):
            for index, step in steps:
                self._put(f"# {number}.{index}  {step}")
                self._step(step)
            self._put("turn += 1")
        with self._within("if ok" if senders or receivers else None):
            self._put(*(f"wires.close_sender(link_{w}, sent_{w}, freed_{w})" for w in senders))
            self._put(*(f"wires.close_receiver(link_{w}, received_{w})" for w in receivers))
        self._put(f"wires.leave(ok, call, rank_{self._plan.rank})")
        self._spoil([step for _, step in steps])

    def _open(self, senders: list[str], receivers: list[str], steps: list[BoundStep]) -> None:
        rank, protocol = self._plan.rank, self._plan.protocol
        for name in dict.fromkeys(senders + receivers):
            peer, channel = map(int, name.split("_"))
            ours = f"rank_{rank} + {layout.first_inbox(rank, peer, protocol)}"
            theirs = f"rank_{peer} + {layout.first_inbox(peer, rank, protocol)}"
            connection = f"channel * {self._form.wire_channels} + {channel}"
            self._put(f"link_{name} = wires.link({ours}, {theirs}, {connection}, {peer})")
        self._put(*(f"sent_{w}, freed_{w} = wires.open_sender(link_{w})" for w in senders))
        self._put(*(f"received_{w} = wires.open_receiver(link_{w})" for w in receivers))
        for side, block in sorted({(s.side, s.block) for s in steps}) if self._routed else ():
            entry = layout.LENGTHS[side] + 8 * block
            self._put(f"{self._length(side, block)} = routing.entry(table, {entry})")

    def _step(self, step: BoundStep) -> None:
        length = self._length(step.side, step.block)
        senders, receivers = _wires(step.targets), _wires(step.sources)
        for w in receivers if self._routed else ():
            with self._within("if turn == 0"):
                hearing = f"routing.hear(ok, call, table, link_{w}, received_{w} + 1, {length})"
                self._put(f"ok, {length} = {hearing}")
        self._put(f"at, n = places.span(cut, {length}, {step.part}, turn)")
        # A rank knows the lengths of its own blocks only, so slices that are empty are left out.
        with self._within("if (turn == 0) | (n > 0)" if self._plan.private_lengths else None):
            self._put(*(f"received_{w} += 1" for w in receivers))
            for w in senders:
                room = f"wires.await_room(ok, call, link_{w}, sent_{w}, freed_{w}, LL)"
                self._put(f"sent_{w} += 1", f"ok, freed_{w} = {room}")
            (self._move_cells if self._ll else self._move_slots)(step, length, senders, receivers)

    def _move_cells(
        self, step: BoundStep, length: str, senders: list[str], receivers: list[str]
    ) -> None:
        terms: list[str] = []
        owns = 0
        for number, source in enumerate(step.sources):
            if source.where is Where.WIRE:
                terms.append(f"heard[{len(terms) - owns}]")
            else:
                owns += 1
                terms.append(f"own_{number}")
                self._put(f"own_{number} = {self._load(source, '', 'll.WORDS')}")
        if receivers:
            links = _tuple([f"link_{w}" for w in receivers])
            numbers = _tuple([f"received_{w}" for w in receivers])
            arguments = f"ok, call, {links}, {numbers}, {length}, n"
            self._put(f"ok, heard = ll.receive({arguments})")
        with self._within("if ok"):
            words, _ = self._compute(step, terms)
            for w in senders:
                self._put(f"ll.send(call, link_{w}, sent_{w}, {length}, {words}, n)")
            for target in step.targets:
                if target.where is not Where.WIRE:
                    self._put(self._store(target, words, ""))
            self._put("tl.debug_barrier()")
            self._put(*(f"wires.free(link_{w}, received_{w}, LL)" for w in receivers))

    def _move_slots(
        self, step: BoundStep, length: str, senders: list[str], receivers: list[str]
    ) -> None:
        in_flag = "turns * 0" if self._routed else length
        for w in receivers:
            self._put(f"ok = wires.await_message(ok, call, link_{w}, received_{w}, {in_flag})")
        if self._routed and receivers:
            self._put("n = routing.kept(table, n)")
        # As many loads are in flight as leave a thread registers for its arithmetic.
        converts = any(each.narrow for each in (*step.sources, *step.targets)) or step.narrows
        load = len(step.sources) * (2 if converts else 1)
        count = layout.THREADS * (8 if load <= 2 else 4 if load <= 4 else 2)
        with self._within("if ok"):
            with self._within(f"for k in range(0, n, {8 * count})"):
                terms = [f"source_{number}" for number in range(len(step.sources))]
                for term, source in zip(terms, step.sources, strict=True):
                    self._put(f"{term} = {self._load(source, 'k', str(count))}")
                words, vector = self._compute(step, terms)
                for target in step.targets:
                    self._put(self._store(target, vector if target.narrow else words, "k"))
            for w in senders if self._routed else ():
                self._put(f"routing.state(table, link_{w}, sent_{w}, {length})")
            self._put("memory.fence()" if senders or receivers else "tl.debug_barrier()")
            self._put(*(f"wires.post(call, link_{w}, sent_{w}, {in_flag})" for w in senders))
            self._put(*(f"wires.free(link_{w}, received_{w}, LL)" for w in receivers))

    def _compute(self, step: BoundStep, terms: list[str]) -> tuple[str, str]:
        """The names of the result as words, and as a narrow vector."""
        first, needs_words = step.sources[0], not all(each.narrow for each in step.targets)
        if len(terms) == 1 and not step.narrows and not (first.narrow and needs_words):
            return terms[0], terms[0]
        values = [
            f"narrow.widen({term}, TYPE, PRECISION)"
            if source.narrow
            else f"arithmetic.unpack({term}, TYPE)"
            for term, source in zip(terms, step.sources, strict=True)
        ]
        self._put(f"total = {values[0]}")
        self._put(*(f"total = arithmetic.fold(total, {each}, OP)" for each in values[1:]))
        assert self._form.arithmetic
        if self._form.arithmetic.averages and step.divisor > 1:
            self._put(f"total = arithmetic.divide(total, {step.divisor})")
        if step.narrows:
            self._put("vector = narrow.quantise(total, TYPE, PRECISION)")
            self._put(*["total = narrow.widen(vector, TYPE, PRECISION)"] * needs_words)
        self._put(*["words = arithmetic.pack(total, TYPE)"] * needs_words)
        return "words", "vector" if step.narrows else terms[0]

    def _load(self, source: Operand, k: str, count: str) -> str:
        start = self._address(source, "wires.incoming(link_{0}, received_{0})")
        if source.narrow:
            return f"narrow.load({start}, {k}, n, {count}, TYPE, PRECISION, SLICE)"
        function = "load" if source.where <= Where.OUTPUT else "load_padded"
        return f"places.{function}({start}{k and ' + k'}, n{k and ' - k'}, {count})"

    def _store(self, target: Operand, value: str, k: str) -> str:
        start = self._address(target, "wires.outgoing(link_{0}, sent_{0})")
        if target.narrow:
            return f"narrow.store({start}, {value}, {k}, n, TYPE, PRECISION, SLICE)"
        function = "store" if target.where <= Where.OUTPUT else "store_padded"
        return f"places.{function}({start}{k and ' + k'}, {value}, n{k and ' - k'})"

    def _address(self, operand: Operand, on_wire: str) -> str:
        if operand.where is Where.WIRE:
            return on_wire.format(*_wires((operand,)))
        if operand.where is Where.SCRATCH:
            return f"scratch + {operand.number} * SLICE"
        return f"{self._block(operand)} + at"

    def _block(self, place: Operand) -> str:
        array, side = place.where.name.lower(), int(place.where)
        if self._routed:
            return f"{array} + routing.entry(table, {layout.STARTS[side] + 8 * place.number})"
        if self._form.lengths is Lengths.EVEN and place.number:
            return f"{array} + {place.number} * length"
        return " + ".join([array, *(self._length(side, block) for block in range(place.number))])

    def _spoil(self, steps: list[BoundStep]) -> None:
        """In place, a chunk that is only copied from the input is that input, and stays."""
        spoilt: dict[str, str | None] = {}
        for step in steps:
            source, *others = step.sources
            copies = source.where is Where.INPUT and not others
            for target in step.targets:
                if target.where is Where.OUTPUT:
                    block, length = self._block(target), self._length(step.side, step.block)
                    if self._routed:
                        spoilt["routing.spoil_counts(table)"] = None
                        length = f"routing.kept(table, {length})"
                    line = f"places.spoil({block}, cut, {length}, {step.part}, turns)"
                    spoilt[line] = f"if {block} != {self._block(source)}" if copies else None
        with self._within("if not ok" if spoilt else None):
            for line, condition in spoilt.items():
                with self._within(condition):
                    self._put(line)


def _wires(operands: tuple[Operand, ...]) -> list[str]:
    return [f"{each.number}_{each.channel}" for each in operands if each.where is Where.WIRE]


def _tuple(names: list[str]) -> str:
    return f"({', '.join(names)}{',' * (len(names) == 1)})"


def _comment(text: str) -> str:
    """A schedule's name may come from a file, and must stay text."""
    return re.sub(r"[^\w .,()+=/-]", "?", text, flags=re.ASCII)
