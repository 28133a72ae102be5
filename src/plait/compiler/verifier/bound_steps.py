"""Prove that the steps of a composition, as the engine gets them, have no deadlock and no race.

Binding puts the steps of proved sweeps into lanes, narrows their waits and gives them scratch. This
reads only the resulting numbers. A rank can have 400,000 steps, so they are NumPy's to go through.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait.compiler.plan import WHERE_BITS, BoundSweep, Numbers, SweptLanes, Where, code_of
from plait.compiler.verifier.phases import fail
from plait.language.composition import Composition

_Array: TypeAlias = NDArray[np.int32]
_Flags: TypeAlias = NDArray[np.bool_]

_WHERE = (1 << WHERE_BITS) - 1
_WIRE = int(Where.WIRE)
_BATCH = 1 << 15  # Accesses are checked about so many at a time, to save memory.


def check_bound_steps(whole: Composition, lanes: SweptLanes, loops: Sequence[int]) -> None:
    """`loops` has each sweep's. Steps must keep the proved order: by loop, chunk and sweep."""
    steps = _Steps(whole, lanes, loops)
    waits, keys = _Waits(steps), _accesses(steps)
    cuts = keys.searchsorted(keys[_BATCH::_BATCH] >> 32 << 32)  # Never within a place.
    for batch in filter(len, np.split(keys, cuts)):
        place, writes = batch >> 32, (batch & 1).astype(bool)
        step, here = steps.in_order[batch >> 1 & (1 << 31) - 1], np.arange(len(batch))
        # By transitivity, it is enough to order each access with the nearest writes to its place.
        before = np.maximum.accumulate(here * writes)[:-1]
        follows = (place[before] == place[1:]) & writes[before]
        waits.require(step[before[follows]], step[1:][follows], 0)
        after = np.minimum.accumulate(np.where(writes, here, here[-1])[::-1])[::-1]
        precedes = (place[after] == place) & writes[after] & ~writes
        waits.require(step[precedes], step[after[precedes]], 0)
        # Every slice has its own part of the arrays, but the same scratch.
        in_scratch = place & _WHERE == Where.SCRATCH
        first = np.maximum.accumulate(here * (np.diff(place, prepend=-1) > 0))[in_scratch]
        if not writes[first].all():
            fail(whole, "a bound step reads scratch that none has written", "unwritten")
        waits.require(step[in_scratch], step[first], 1)


class _Steps:
    """Steps are numbered lane after lane. A *row* numbers them sweep after sweep instead."""

    def __init__(self, whole: Composition, lanes: SweptLanes, loops: Sequence[int]) -> None:
        self.whole, self.sweeps = whole, lanes.sweeps
        self._lengths = np.array(lanes.lengths, np.int32)
        self._starts = _starts(self._lengths)
        self.lanes, self.total = len(lanes.lengths), sum(lanes.lengths)
        self.lane = _count(self.lanes).repeat(self._lengths)
        self.counts = np.array([sweep.steps for sweep in self.sweeps], np.int32)
        self.first_rows = _starts(self.counts)
        self.of_row = self.at(
            _joined([(sweep.lane, sweep.steps) for sweep in self.sweeps]),
            _joined([(sweep.position, sweep.steps) for sweep in self.sweeps]),
        )
        turns = (np.array(loops, np.int64) * self.total - self.first_rows).repeat(self.counts)
        turns += _count(len(turns))
        self.in_order = self.of_row[turns.argsort(kind="stable")]
        self.time = np.full(self.total, -1, np.int32)
        self.time[self.in_order] = _count(len(turns))
        if len(turns) != self.total or (self.time < 0).any():
            fail(whole, "its bound steps do not fill their lanes", "malformed")
        earlier = _count(self.total)[:-1][np.diff(self.lane) == 0]
        self.require_earlier(earlier, earlier + 1)

    def at(self, lanes: _Array, positions: _Array) -> _Array:
        if (lanes >= self.lanes).any() or (positions >= self._lengths[lanes]).any():
            fail(self.whole, "it names a bound step that does not exist", "malformed")
        return self._starts[lanes] + positions

    def require_earlier(self, first: _Array, second: _Array) -> None:
        for wrong in np.flatnonzero(self.time[first] >= self.time[second])[:1]:
            problem = "the second waits for the first, which may come later"
            self.refuse("deadlock", problem, first[wrong], second[wrong])

    def refuse(self, fault: str, problem: str, *steps: int) -> NoReturn:
        names = [f"{self.lane[each]}.{each - self._starts[self.lane[each]]}" for each in steps]
        fail(self.whole, f"of the bound steps {' and '.join(names)}, {problem}", fault)


class _Waits:
    def __init__(self, steps: _Steps) -> None:
        self._steps = steps
        fields, pieces = array("I"), []
        for sweep, first in zip(steps.sweeps, steps.first_rows.tolist(), strict=True):
            only_waits = not sweep.sources
            for lane, positions, lag, row in sweep.after:
                count = 1 if isinstance(positions, int) else sweep.steps
                fields.extend((first + row, count, lane, lag, only_waits))
                pieces.append((positions, count))
        firsts, counts, *others = np.frombuffer(fields, np.int32).reshape(-1, 5).T
        lanes, lags, is_join = (each.repeat(counts) for each in others)
        waiter = steps.of_row[_ranges(firsts, counts)]
        awaited = steps.at(lanes, _joined(pieces))
        steps.require_earlier(awaited[lags == 0], waiter[lags == 0])

        # A step that only waits stands for those that it waits for.
        joins = (is_join == 1) & (lags == 0)
        self._proxy = _count(steps.total)
        self._proxy[awaited[joins]] = waiter[joins]

        # For each two lanes, and each waiter in turn, the furthest step that has been waited for.
        base = self._base(awaited, waiter, lags)
        order = (base + waiter).argsort(kind="stable")
        self._waiters = (base + waiter)[order]
        self._reached = np.maximum.accumulate(np.append(-1, (base + awaited)[order]))

    def require(self, first: _Array, second: _Array, lag: int) -> None:
        """Each second step must come after its first, of the slice that is `lag` earlier."""
        left = self._steps.lane[first] != self._steps.lane[second]
        left[left] = ~self._is_met(first[left], second[left], lag)
        left[left] = ~self._is_met(self._proxy[first[left]], second[left], lag)
        for wrong in np.flatnonzero(left)[:1]:
            problem = "nothing makes the second wait for the first" + " of the slice before" * lag
            self._steps.refuse("race", problem, first[wrong], second[wrong])

    def _is_met(self, first: _Array, second: _Array, lag: int) -> _Flags:
        base = self._base(first, second, lag)
        return self._reached[self._waiters.searchsorted(base + second, "right")] >= base + first

    def _base(self, awaited: _Array, waiter: _Array, lag: _Array | int) -> NDArray[np.int64]:
        steps = self._steps
        lanes = steps.lane[awaited].astype(np.int64) * steps.lanes + steps.lane[waiter]
        return np.asarray((lanes * 2 + lag) * steps.total, np.int64)


def _accesses(steps: _Steps) -> NDArray[np.int64]:
    """Those of a call in place, sorted, as a place, a time and a write, in 32 bits, 31 and 1."""
    overlay = steps.whole.collective.overlay(steps.whole.rank)
    given, made = map(code_of, (Where.INPUT, Where.OUTPUT), overlay) if overlay else (-1, -1)
    parts = _joined([(sweep.part, sweep.steps) for sweep in steps.sweeps])
    most_parts = np.int64(parts.max(initial=0) + 1)
    # In place, a copy from the input to the output changes nothing.
    delivers = _joined([(_copied(sweep), sweep.steps) for sweep in steps.sweeps]) == given
    keys = array("q")
    for fields, pieces in _operands(steps):
        firsts, counts, are_written = np.frombuffer(fields, np.int32).reshape(-1, 3).T
        rows, codes = _ranges(firsts, counts), _joined(pieces)
        writes = (are_written.repeat(counts) == 1) & ~((codes == made) & delivers[rows])
        codes[codes == given] = made
        number, where = codes >> WHERE_BITS, codes & _WHERE
        number = np.where(where == Where.SCRATCH, number, number * most_parts + parts[rows])
        time = steps.time[steps.of_row[rows]]
        keys.frombytes(((number << WHERE_BITS | where) << 32 | time << 1 | writes).tobytes())
    found = np.asarray(keys)
    found.sort()
    return found


def _operands(steps: _Steps) -> Iterator[tuple["array[int]", list[tuple[Numbers, int]]]]:
    """Batches of those in memory: for each its first row, its rows, if it is written; its codes."""
    fields, pieces, size = array("I"), [], 0
    for sweep, first in zip(steps.sweeps, steps.first_rows.tolist(), strict=True):
        for is_written, operands in enumerate((sweep.sources, sweep.targets)):
            for codes, _, _ in operands:
                if (codes if isinstance(codes, int) else codes[0]) & _WHERE != _WIRE:
                    fields.extend((first, sweep.steps, is_written))
                    pieces.append((codes, sweep.steps))
                    size += sweep.steps
        if size > _BATCH or sweep is steps.sweeps[-1]:
            yield fields, pieces
            fields, pieces, size = array("I"), [], 0


def _copied(sweep: BoundSweep) -> Numbers:
    """The source of a sweep that neither adds nor converts. For any other, no place's code."""
    return sweep.sources[0].codes if len(sweep.sources) == 1 and not sweep.quantizes else _WIRE


def _joined(pieces: list[tuple[Numbers, int]]) -> _Array:
    """Each piece has the numbers of so many steps."""
    whole = array("I")
    for numbers, count in pieces:
        if not isinstance(numbers, int):
            whole += numbers
        elif count == 1:
            whole.append(numbers)
        else:
            whole += array("I", [numbers]) * count
    return np.frombuffer(whole, np.int32)


def _ranges(firsts: _Array, counts: _Array) -> _Array:
    rows = _count(counts.sum())
    rows += (firsts - _starts(counts)).repeat(counts)
    return rows


def _starts(lengths: _Array) -> _Array:
    return np.asarray(lengths.cumsum() - lengths, np.int32)


def _count(total: int) -> _Array:
    return np.arange(total, dtype=np.int32)
