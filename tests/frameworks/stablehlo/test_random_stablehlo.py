"""Seeded programs of collectives give the same integers before and after the passes.

A grid is (replicas, partitions). The generator works out for itself who is joined to whom.
"""

import random
from collections import Counter

import pytest

import plait
from tests.frameworks.stablehlo.stablehlo_interpreter import MAX_JOINED, interpret
from tests.frameworks.stablehlo.stablehlo_text import (
    GATHERING,
    KINDS,
    collective,
    constant,
    module,
    outcomes,
)
from tests.frameworks.stablehlo.stablehlo_xla import execute

GRIDS = [(1, 1), (1, 4), (4, 1), (2, 2)]
LENGTH, INDEX = 8, "tensor<i32>"
PERMUTE, BROADCAST = KINDS[4:]
# For each meaning of the ids: the options that ask for it.
MODES = {
    "replicas": {},
    "partitions": {"channel": 1},
    "whole replicas": {"channel": 1},
    "devices": {"channel": 1, "global_ids": True},
}


def vector(length=LENGTH):
    return f"tensor<{length}xi32>"


T = vector()


class Program:
    """Only devices within one block of `span` neighbours are joined.

    The interpreter aborts at a pair from a device to itself, and has a race where a group meets
    twice on one channel. So its programs have no such pairs, no shared channels, and loops of one
    turn.
    """

    def __init__(self, seed, grid, span, is_interpreted):
        self.is_interpreted = is_interpreted
        # XLA has no broadcast for the CPU.
        kinds = [kind for kind in KINDS if is_interpreted or kind != BROADCAST] + ["sliced"] * 2
        self.random, self.grid, self.span, self.kinds = random.Random(seed), grid, span, kinds
        self.lines, self.functions, self.names = [], [], 0
        # What a pass that knows the grid should do with each collective, in no order.
        self.expected = Counter()
        self.lines.append(f"%y = stablehlo.negate {self.steps('%x', 4, 2)} : {T}")

    def text(self, declared=True):
        grid = self.grid if declared else None
        return module("\n".join(self.lines), grid, T, beside="\n".join(self.functions))

    def name(self):
        self.names += 1
        return f"%v{self.names}"

    def let(self, value):
        self.lines.append(f"{(name := self.name())} = {value}")
        return name

    def apply(self, operator, *operands, kind=T):
        return self.let(f"stablehlo.{operator} {', '.join(operands)} : {kind}")

    def device(self):
        replica, partition = (
            self.apply(
                "convert",
                self.let(f"stablehlo.{each}_id : tensor<ui32>"),
                kind=f"(tensor<ui32>) -> {INDEX}",
            )
            for each in ("replica", "partition")
        )
        first = self.apply("multiply", replica, self.let(constant(self.grid[1])), kind=INDEX)
        return self.apply("add", first, partition, kind=INDEX)

    def steps(self, x, count, depth):
        for _ in range(count):
            is_nested = depth and self.random.random() < 0.25
            y = self.nested(x, depth - 1) if is_nested else self.collective(x)
            # Both count, so that no later step can hide a wrong one.
            odd = self.let(constant([self.random.randrange(3, 99, 2) for _ in range(LENGTH)]))
            x = self.apply("add", self.apply("multiply", x, odd), y)
        return x

    def block(self, x, depth):
        outer, self.lines = self.lines, []
        y = self.steps(x, self.random.randint(1, 2), depth)
        inner, self.lines = self.lines, outer
        return "\n".join(inner), y

    def nested(self, x, depth):
        form, inner = self.random.choice(["call", "case", "while"]), self.name()
        if form == "call":
            body, y = self.block(inner, depth)
            self.functions.append(
                f"func.func private @{inner[1:]}({inner}: {T}) -> {T} {{{body} return {y} : {T}}}"
            )
            return self.let(f"func.call @{inner[1:]}({x}) : ({T}) -> {T}")
        if form == "case":
            blocks = [self.block(x, depth) for _ in range(2)]
            regions = ", ".join(f"{{{body} stablehlo.return {y} : {T}}}" for body, y in blocks)
            which = self.let(constant(self.random.randrange(2)))
            return self.let(f'"stablehlo.case"({which}) ({regions}) : ({INDEX}) -> {T}')
        turns = 1 if self.is_interpreted else 2
        zero, one, end = (self.let(constant(number)) for number in (0, 1, turns))
        (body, y), turn, more, loop = self.block(inner, depth), *(self.name() for _ in range(3))
        self.lines.append(
            f"""{loop}:2 = stablehlo.while({turn} = {zero}, {inner} = {x}) : {INDEX}, {T} cond {{
                {more} = stablehlo.compare LT, {turn}, {end} : ({INDEX}, {INDEX}) -> tensor<i1>
                stablehlo.return {more} : tensor<i1>
            }} do {{
                {body}
                {more} = stablehlo.add {turn}, {one} : {INDEX}
                stablehlo.return {more}, {y} : {INDEX}, {T}
            }}"""
        )
        return f"{loop}#1"

    def groups(self, kind):
        """A mode, its rows, their groups of devices, and whether the rows name everyone."""
        replicas, width = self.grid
        modes = ["whole replicas", "devices"] if kind in GATHERING else ["partitions"]
        while True:
            mode = self.random.choice(["replicas", *modes])
            count = {"partitions": width, "devices": replicas * width}.get(mode, replicas)
            ids = self.random.sample(range(count), count)
            size = self.random.choice([each for each in (1, 2, 4) if each <= count])
            rows = [ids[at : at + size] for at in range(0, count, size)]
            if kind == PERMUTE:
                rows = [[row[at - 1], row[at]] for row in rows for at in range(size)]
            is_whole = kind not in (PERMUTE, BROADCAST) or self.random.random() < 0.7
            if not is_whole:
                rows = rows[1:]
            if kind == PERMUTE and size == 1 and self.is_interpreted:
                rows = []
            groups = {
                "replicas": [[r * width + p for r in row] for p in range(width) for row in rows],
                "partitions": [
                    [r * width + p for p in row] for r in range(replicas) for row in rows
                ],
                "whole replicas": [
                    [r * width + p for r in row for p in range(width)] for row in rows
                ],
                "devices": rows,
            }[mode]
            is_near = all(len({each // self.span for each in group}) == 1 for group in groups)
            if is_near and (rows or kind == PERMUTE):
                return mode, rows, groups, is_whole

    def collective(self, x):
        kind = self.random.choice(self.kinds)
        if is_sliced := kind == "sliced":
            kind = "all_reduce"
        mode, rows, groups, is_whole = self.groups(kind)
        size = max((len(set(group)) for group in groups), default=1)
        length = {"all_gather": LENGTH * size, "reduce_scatter": LENGTH // size}.get(kind, LENGTH)
        options = MODES[mode] | {"takes": T, "gives": vector(length), "parts": size}
        if "channel" in options:
            options["channel"] = self.names + 1
        elif self.is_interpreted:
            options["channel"] = -self.names  # It means what no channel does.
        operator = self.random.choice(["add", "maximum"])
        table = rows or "dense<> : tensor<0x2xi64>"
        y = self.let(collective(kind, table, x, operator=operator, **options))
        outcome = "removed" if not rows or (size == 1 and is_whole) else "kept"
        if is_sliced and size > 1:
            y, is_own = self.sliced(y, x, groups)
            length //= size
            # XLA and the specification differ on the order within several whole replicas.
            is_ordered = mode != "whole replicas" or 1 in (len(rows[0]), self.grid[1])
            outcome = "rewritten" if is_own and is_ordered else "kept"
        self.expected[outcome] += 1
        return self.resized(y, length)

    def sliced(self, total, other, groups):
        """Each device takes its own slice, or one of them takes its neighbour's."""
        length = LENGTH // len(groups[0])
        starts = {device: at * length for group in groups for at, device in enumerate(group)}
        starts = [starts[device] for device in range(len(starts))]
        if not (is_own := self.random.random() < 0.7):
            starts[-1] = (starts[-1] + length) % LENGTH
        if self.random.random() < 0.5:
            total = self.apply("subtract", other, total)
        start = self.cut(self.let(constant(starts)), len(starts), self.device(), 1)
        start = self.apply("reshape", start, kind=f"({vector(1)}) -> {INDEX}")
        return self.cut(total, LENGTH, start, length), is_own

    def cut(self, x, whole, start, length):
        kind = f"({vector(whole)}, {INDEX}) -> {vector(length)}"
        return self.apply("dynamic_slice", x, start, f"sizes = [{length}]", kind=kind)

    def resized(self, x, length):
        if length < LENGTH:
            count = LENGTH // length
            kind = f"({', '.join([vector(length)] * count)}) -> {T}"
            return self.apply("concatenate", *[x] * count, "dim = 0", kind=kind)
        stride = length // LENGTH
        return self.apply("slice", f"{x} [0:{length}:{stride}]", kind=f"({vector(length)}) -> {T}")


def check(run, seeds, span):
    cases, seen = {}, Counter()
    for grid in GRIDS:
        for seed in seeds:
            program = Program(f"{seed} {grid} {span}", grid, span, run is interpret)
            known = plait.optimize(program.text())
            assert Counter(outcomes(known)) == program.expected, (grid, seed)
            seen += program.expected
            # With less knowledge less may go, but what goes must be as right.
            devices = grid[0] * grid[1] if seed % 2 else None
            guessed = plait.optimize(program.text(declared=False), devices=devices)
            cases[grid, seed] = program.text(), known.graph, guessed.graph
    assert set(seen) == {"removed", "rewritten", "kept"}
    values = iter(run(*((text, grid) for (grid, _), texts in cases.items() for text in texts)))
    for case, texts in cases.items():
        before, *after = (next(values) for _ in texts)
        assert after == [before, before], case


@pytest.mark.parametrize("span", [2, 4])
def test_the_reference_interpreter_gets_the_same(span, soak):
    if span > MAX_JOINED:
        pytest.skip(f"the interpreter needs {span} cores to join {span} devices")
    check(interpret, range(40 * soak), span)


@pytest.mark.slow
def test_xla_gets_the_same(soak):
    check(execute, range(6 * soak), 4)
