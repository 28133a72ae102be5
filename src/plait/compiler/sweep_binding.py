"""Number the lanes, steps and scratch of a rank's sweeps. No step moves, and none is fused."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, groupby

from plait.compiler.plan import BoundSweep, Numbers, SweptDependency, SweptOperand, Where, code_of
from plait.language.bundles import Bundle, bits
from plait.language.composition import Composition
from plait.language.schedule import Wire
from plait.language.sweeps import GIVEN, MADE, Column, Operand, Peers, Store, Sweep

_UNIT = code_of(Where.INPUT, 1)  # What an operand's code grows by with its number.


class Layout:
    """Sweeps on some channels. Each has a copy of the lanes, for its own part of every chunk."""

    def __init__(
        self, whole: Composition, sweeps: list[Sweep], channels: int, is_alltoallv: bool
    ) -> None:
        self._whole, self._sweeps = whole, sweeps
        self._channels, self._is_alltoallv = channels, is_alltoallv
        self._places = _Places(whole)
        self._lanes: list[Sequence[int]] = []  # For each sweep: one, or one for each chunk.
        self._positions: list[Sequence[int]] = []  # For each sweep and chunk, in its lane.
        self._joins: dict[int, int] = {}  # By sweep, a lane that only waits for all of its lanes.
        self._lengths: list[int] = []
        self._number_steps()
        self._awaited: dict[tuple[int, int, int], int] = {}
        one = [*map(self._bind, range(len(sweeps))), *map(self._join, self._joins)]
        self.scratch_chunks = self._places.scratch_chunks * channels
        self.lengths = self._lengths * channels
        self.reads_output = self._places.reads_output
        self.sweeps = one
        if channels > 1:
            self.sweeps = [self._copy(each, copy) for copy in range(channels) for each in one]

    def _number_steps(self) -> None:
        sweeps, lengths = self._sweeps, self._lengths
        first: dict[object, int] = {}
        for number, sweep in enumerate(sweeps):
            width = sweep.bundle.chunks() if sweep.lane is None else 1
            key = (number,) if sweep.lane is None else sweep.lane
            if key not in first:
                first[key] = len(lengths)
                lengths += [int(sweep.lane is None)] * width
            self._lanes.append(range(first[key], first[key] + width))
            self._positions.append([0] if sweep.lane is None else [])
        for _, loop in groupby(range(len(sweeps)), lambda number: sweeps[number].loop):
            by_lane = defaultdict(list)
            for number in loop:
                if sweeps[number].lane is not None:
                    by_lane[self._lanes[number][0]].append(number)
            for lane, numbers in by_lane.items():
                self._take_turns(lane, {n: sweeps[n].bundle.chunks() for n in numbers})
        for other in sorted({other for sweep in sweeps for other in sweep.after + sweep.behind}):
            if sweeps[other].lane is None:
                self._joins[other] = len(lengths)
                lengths.append(1)

    def _take_turns(self, lane: int, chunks: dict[int, int]) -> None:
        done = 0
        for turns in sorted(set(chunks.values())):
            running = [number for number, total in chunks.items() if total >= turns]
            start = self._lengths[lane]
            end = self._lengths[lane] = start + (turns - done) * len(running)
            for first, number in enumerate(running, start):
                own = range(first, end, len(running))
                self._positions[number] = [*self._positions[number], *own] if done else own
            done = turns

    def _bind(self, number: int) -> BoundSweep:
        whole, sweep = self._whole, self._sweeps[number]
        rows, columns = (list(bits(mask)) for mask in sweep.bundle)
        if sweep.has_peers:  # A rank starts with the next, so that no two start with the same.
            rows, columns = (
                [each for each in side if each > whole.rank]
                + [each for each in side if each <= whole.rank]
                for side in (rows, columns)
            )
        parts, times = whole.collective.parts, len(rows)
        # In an all-to-all with counts, a block from a peer has a length in the output's table.
        side = int(self._is_alltoallv and sweep.bundle.rows != 1 << whole.rank)
        blocks = rows if side else [column // parts for column in columns] * times
        names = self._places.names(rows, columns)

        def operand(of: Operand, peers: list[int], converted: bool, reads: bool) -> SweptOperand:
            if isinstance(of, Wire):
                return SweptOperand(code_of(Where.WIRE, of.peer), of.channel, converted)
            if isinstance(of, Peers):
                codes = [code_of(Where.WIRE, peer) for peer in peers]
                return SweptOperand(_numbers(codes), of.channel, converted)
            assert isinstance(of, Store)
            codes = self._places.codes(of, names, reads)
            return SweptOperand(_numbers(codes), 0, converted and of > MADE)

        if isinstance(first := sweep.sources[0], Column):
            sources = tuple(self._inputs(first, columns, sweep.form.sources[1]))
        else:
            forms = zip(sweep.sources, sweep.form.sources, strict=True)
            sources = tuple([operand(each, rows, converted, True) for each, converted in forms])
        return BoundSweep(
            len(names),
            _numbers(self._lanes[number]),
            _numbers(self._positions[number]),
            side,
            _numbers(blocks),
            _numbers([column % parts for column in columns] * times) if parts > 1 else 0,
            whole.collective.ranks if sweep.completes else 1,
            sources,
            tuple([operand(each, columns, sweep.form.result, False) for each in sweep.targets]),
            (*self._waits(number, sweep.after, 0), *self._waits(number, sweep.behind, 1)),
            sweep.quantizes,
        )

    def _inputs(self, of: Column, column: list[int], converted: bool) -> Iterator[SweptOperand]:
        places, rank = self._places, self._whole.rank
        names = places.names(range(self._whole.collective.ranks), column)
        [own] = places.codes(of.own, [names.pop(rank)], True)
        operands = [
            SweptOperand(code, 0, converted) for code in places.codes(of.others, names, True)
        ]
        yield from (*operands[:rank], SweptOperand(own), *operands[rank:])

    def _waits(self, number: int, others: tuple[int, ...], lag: int) -> Iterator[SweptDependency]:
        """To wait for a step is to wait for all before it, so a lane need not wait again."""
        sweep, lane = self._sweeps[number], self._lanes[number][0]
        steps, latest = sweep.bundle.chunks(), dict[int, int]()
        for other in others:
            if other in self._joins:
                latest[self._joins[other]] = 0
            elif steps > 1 and sweep.keeps_step(self._sweeps[other]):
                yield SweptDependency(self._lanes[other][0], _numbers(self._positions[other]), lag)
            else:
                theirs = self._lanes[other][0]
                latest[theirs] = max(latest.get(theirs, 0), self._positions[other][-1])
        for theirs, position in latest.items():
            if sweep.lane is None:  # Each of its lanes must wait.
                yield SweptDependency(theirs, array("I", [position]) * steps, lag)
            elif position > self._awaited.get((lane, theirs, lag), -1):
                self._awaited[lane, theirs, lag] = position
                yield SweptDependency(theirs, position, lag)

    def _join(self, number: int) -> BoundSweep:
        waits = tuple([SweptDependency(lane, 0) for lane in self._lanes[number]])
        return BoundSweep(1, self._joins[number], 0, after=waits)

    def _copy(self, sweep: BoundSweep, copy: int) -> BoundSweep:
        """A channel's copies have consecutive numbers, and so take different interfaces."""
        copies, lanes = self._channels, copy * len(self._lengths)
        shifts = [0] * _UNIT
        shifts[Where.SCRATCH] = copy * self._places.scratch_chunks * _UNIT

        def moved(operand: SweptOperand) -> SweptOperand:
            codes, channel, converted = operand
            if isinstance(codes, int):
                codes += shifts[codes % _UNIT]
            elif shifts[Where.SCRATCH]:
                codes = array("I", [code + shifts[code % _UNIT] for code in codes])
            return SweptOperand(codes, channel * copies + copy, converted)

        return sweep._replace(
            lane=_scaled(sweep.lane, 1, lanes),
            part=_scaled(sweep.part, copies, copy),
            sources=tuple(map(moved, sweep.sources)),
            targets=tuple(map(moved, sweep.targets)),
            after=tuple([SweptDependency(at + lanes, on, lag) for at, on, lag in sweep.after]),
        )


class _Places:
    """Where each store has each chunk. A chunk gets scratch when it first needs some."""

    def __init__(self, whole: Composition) -> None:
        job = whole.collective
        self._width = job.ranks * job.parts
        self.scratch_chunks = 0
        self.reads_output = False
        self._wide = 1 + whole.conversions.widens  # Chunks of scratch for one of a spare store.
        self._inputs = self._buffer(whole.input, Where.INPUT, job.parts)
        self._outputs = self._buffer(whole.output, Where.OUTPUT, job.parts)
        self._stores: dict[Store, dict[int, int]] = defaultdict(dict)
        self._stores[MADE], self._stores[GIVEN] = dict(self._outputs), self._outputs | self._inputs

    def names(self, rows: Sequence[int], columns: list[int]) -> list[int]:
        """A number for each chunk, in order."""
        starts = [row * self._width for row in rows]
        return [start + column for start in starts for column in columns]

    def codes(self, store: Store, names: list[int], reads: bool) -> list[int]:
        known = self._stores[store]
        if not reads and (new := [name for name in names if name not in known]):
            step = 1 if store == MADE else self._wide
            first = code_of(Where.SCRATCH, self.scratch_chunks)
            self.scratch_chunks += step * len(new)
            added = dict(zip(new, count(first, step * _UNIT)))
            known.update(added)
            if store == MADE:
                for name in added.keys() & self._inputs.keys():
                    del added[name]
                self._stores[GIVEN].update(added)
        codes = list(map(known.__getitem__, names))
        if reads and not self.reads_output:
            self.reads_output = any(code % _UNIT == Where.OUTPUT for code in codes)
        return codes

    def _buffer(self, bundle: Bundle, where: Where, parts: int) -> dict[int, int]:
        names, first = self.names(*(list(bits(mask)) for mask in bundle)), code_of(where, 0)
        return {name: first + k // parts * _UNIT for k, name in enumerate(names)}


def _numbers(values: Sequence[int]) -> Numbers:
    return values[0] if len(values) == 1 else array("I", values)


def _scaled(values: Numbers, factor: int, offset: int) -> Numbers:
    if isinstance(values, int):
        return values * factor + offset
    return array("I", [value * factor + offset for value in values])
