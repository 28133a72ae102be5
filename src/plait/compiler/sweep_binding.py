"""Number the lanes, steps and scratch of a rank's sweeps. No step moves, and none is fused."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, product

from plait.compiler.plan import BoundSweep, Numbers, SweptDependency, SweptOperand, Where, code_of
from plait.compiler.sweep_places import UNIT, Places
from plait.language.bundles import Bundle
from plait.language.composition import Composition
from plait.language.schedule import Wire
from plait.language.sweeps import MADE, Column, Operand, Peers, Store, Sweep

_FIRST_WIRE = code_of(Where.WIRE, 0)

# Between longer sweeps on different bundles, a wait for each chunk would outnumber the steps.
_FEW_CHUNKS = 8


class Layout:
    """Sweeps on some channels. Each has a copy of the lanes, for its own part of every chunk."""

    def __init__(
        self,
        whole: Composition,
        sweeps: list[Sweep],
        channels: int,
        is_alltoallv: bool,
        stable: Mapping[int, Store] = {},
    ) -> None:
        self._whole, self._sweeps, self._stable = whole, sweeps, stable
        self._channels, self._is_alltoallv = channels, is_alltoallv
        self._places = Places(whole)
        self._lanes: list[Sequence[int]] = []  # For each sweep: one, or one for each chunk.
        self._positions: list[Sequence[int]] = []  # For each sweep and chunk, in its lane.
        self._joins: dict[int, int] = {}  # By sweep, a lane that only waits for all of its lanes.
        self._lengths: list[int] = []
        self._number_steps()
        self._few_chunks = list(map(self._chunks_if_few, sweeps))
        self._awaited: dict[tuple[int, int, int], tuple[int, int]] = {}
        one = [*map(self._bind, range(len(sweeps))), *map(self._join, self._joins)]
        self.scratch_chunks = self._places.scratch_chunks * channels
        self.lengths = self._lengths * channels
        self.reads_output = self._places.reads_output
        # A join comes after its sweep's loop, and before the next.
        loops = [2 * sweep.loop for sweep in sweeps] + [2 * sweeps[n].loop + 1 for n in self._joins]
        self.loops = loops * channels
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
            # A rank's first lane is for the next rank, so that no two ranks start with the same.
            lanes = range(first[key], first[key] + width)
            turn = width - self._whole.rank if sweep.lane is None else 0
            self._lanes.append([*lanes[turn:], *lanes[:turn]])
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
        places, bundle = self._places, sweep.bundle
        rows, columns = map(places.members, bundle)
        parts = whole.collective.parts

        def by_column(values: list[int]) -> Numbers:
            return values[0] if len(set(values)) == 1 else array("I", values) * len(rows)

        def operand(of: Operand, converted: bool, reads: bool) -> SweptOperand:
            if isinstance(of, Wire):
                return SweptOperand(code_of(Where.WIRE, of.peer), of.channel, converted)
            if isinstance(of, Peers):
                codes = [peer * UNIT + _FIRST_WIRE for peer in (rows if reads else columns)]
                return SweptOperand(_numbers(codes), of.channel, converted)
            assert isinstance(of, Store)
            found = places.read(of, bundle) if reads else places.written(of, bundle)
            return SweptOperand(_numbers(found), 0, converted and of > MADE)

        if isinstance(first := sweep.sources[0], Column):
            sources = self._inputs(first, bundle, sweep.form.sources[1])
        else:
            forms = zip(sweep.sources, sweep.form.sources, strict=True)
            sources = tuple([operand(each, converted, True) for each, converted in forms])
        targets = tuple([operand(each, sweep.form.result, False) for each in sweep.targets])
        stable = None
        if (store := self._stable.get(number)) is not None:
            stable = (
                sources[0] if sweep.sources == (store,) else targets[sweep.targets.index(store)]
            )
        # In an all-to-all with counts, a block from a peer has a length in the output's table.
        side = int(self._is_alltoallv and rows != [whole.rank])
        return BoundSweep(
            bundle.chunks(),
            _numbers(self._lanes[number]),
            _numbers(self._positions[number]),
            side,
            _numbers(rows) if side else by_column([column // parts for column in columns]),
            by_column([column % parts for column in columns]) if parts > 1 else 0,
            whole.collective.ranks if sweep.completes else 1,
            sources,
            targets,
            (*self._waits(number, sweep.after, 0), *self._waits(number, sweep.behind, 1)),
            sweep.quantizes,
            stable,
        )

    def _inputs(self, of: Column, own: Bundle, converted: bool) -> tuple[SweptOperand, ...]:
        whole = self._whole
        others = self._places.read(of.others, Bundle(whole.everyone ^ own.rows, own.columns))
        operands = [SweptOperand(code, 0, converted) for code in others]
        operands.insert(whole.rank, SweptOperand(self._places.read(of.own, own)[0]))
        return tuple(operands)

    def _waits(self, number: int, others: tuple[int, ...], lag: int) -> Iterator[SweptDependency]:
        """Sweeps conflict only on the chunks that they share, so a step waits for no others."""
        sweep, lane = self._sweeps[number], self._lanes[number][0]
        steps, own = sweep.bundle.chunks(), self._few_chunks[number]
        latest: dict[tuple[int, int], int] = defaultdict(int)  # By own step and other lane.
        for other in others:
            theirs, positions = self._lanes[other][0], self._positions[other]
            if other in self._joins:
                latest[0, self._joins[other]] = 0
            elif own and (chunks := self._few_chunks[other]):
                for chunk in own.keys() & chunks.keys():
                    key = own[chunk], theirs
                    latest[key] = max(latest[key], positions[chunks[chunk]])
            elif steps > 1 and sweep.keeps_step(self._sweeps[other]):
                yield SweptDependency(theirs, _numbers(positions), lag)
            else:
                latest[0, theirs] = max(latest[0, theirs], positions[-1])
        for (step, theirs), position in sorted(latest.items()):
            if sweep.lane is None:  # Each of its lanes must wait.
                yield SweptDependency(theirs, array("I", [position]) * steps, lag)
                continue
            # A lane need not wait again for what one of its earlier steps has waited for.
            here = self._positions[number][step]
            since, reached = self._awaited.get((lane, theirs, lag), (0, -1))
            if here < since or position > reached:
                self._awaited[lane, theirs, lag] = here, position
                yield SweptDependency(theirs, position, lag, step)

    def _chunks_if_few(self, sweep: Sweep) -> dict[tuple[int, int], int]:
        """The step for each chunk. Empty for a sweep that others wait for as a whole."""
        is_plain = sweep.lane is not None and not isinstance(sweep.sources[0], Column)
        if not is_plain or sweep.bundle.chunks() > _FEW_CHUNKS:
            return {}
        rows, columns = map(self._places.members, sweep.bundle)
        return {chunk: step for step, chunk in enumerate(product(rows, columns))}

    def _join(self, number: int) -> BoundSweep:
        waits = tuple([SweptDependency(lane, 0) for lane in self._lanes[number]])
        return BoundSweep(1, self._joins[number], 0, after=waits)

    def _copy(self, sweep: BoundSweep, copy: int) -> BoundSweep:
        """A channel's copies have consecutive numbers, and so take different interfaces."""
        copies, lanes = self._channels, copy * len(self._lengths)
        shifts = [0] * UNIT
        shifts[Where.SCRATCH] = copy * self._places.scratch_chunks * UNIT

        def moved(operand: SweptOperand) -> SweptOperand:
            codes, channel, converted = operand
            if isinstance(codes, int):
                codes += shifts[codes % UNIT]
            elif shifts[Where.SCRATCH]:
                codes = array("I", [code + shifts[code % UNIT] for code in codes])
            return SweptOperand(codes, channel * copies + copy, converted)

        return sweep._replace(
            lane=_scaled(sweep.lane, 1, lanes),
            part=_scaled(sweep.part, copies, copy),
            sources=tuple(map(moved, sweep.sources)),
            targets=tuple(map(moved, sweep.targets)),
            after=tuple([each._replace(lane=each.lane + lanes) for each in sweep.after]),
        )


def _numbers(values: Sequence[int]) -> Numbers:
    return values[0] if len(values) == 1 else array("I", values)


def _scaled(values: Numbers, factor: int, offset: int) -> Numbers:
    if isinstance(values, int):
        return values * factor + offset
    return array("I", [value * factor + offset for value in values])
