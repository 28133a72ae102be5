"""Instances: copies of a schedule, each with its own lanes, channels and share of every chunk."""

from dataclasses import replace
from typing import TypeVar

from plait.language.places import SCRATCH, Place
from plait.language.program import Chunk, Operation, Program
from plait.language.schedule import Back, Lane, Schedule, Source, Step, Target, Wire, scratch_chunks
from plait.language.tabulated import Spot, Tabulated

_Operand = TypeVar("_Operand", Source, Target)


class Instances:
    """The caller's buffers are cut into *runs* of chunks, and a run's copies lie side by side.

    No run crosses the end of a block, and no step the end of a run. MSCCLang has neither rule, so
    that its instances race where steps differ in length. Elsewhere the layouts are the same.
    """

    def __init__(self, program: Program, copies: int, interleaved: bool) -> None:
        self._copies = copies
        collective = program.collective
        self._run = collective.parts
        if copies == 1:
            return
        ranges = {
            (operation.chunks, chunk.place.position % operation.chunks)
            for operation in program.operations
            for chunk in (*operation.sources, operation.target)
            if chunk.place.buffer is not SCRATCH
        }
        whole = collective.parts
        if isinstance(collective, Tabulated):
            lengths = {size for sizes in collective.sizes for size in sizes if size}
            whole = lengths.pop() if len(lengths) == 1 else 1
            # Interleaving defines the result. Most collectives get the same from one long run.
            if interleaved and self._results(collective, whole) != self._results(collective, 1):
                self._run = 1
            else:
                self._run = whole
        if interleaved and len(ranges) == 1:
            length, offset = ranges.pop()
            if not offset and whole % length == 0:
                self._run = length

    def cut(self, operations: list[Operation], longest: int | None) -> list[Operation]:
        """Split operations at the ends of runs, and where they are longer than `longest`."""
        pieces = []
        for operation in operations:
            if operation.chunks == 1:
                pieces.append(operation)
                continue
            operands = (*operation.sources, operation.target)
            starts = [c.place.position for c in operands if c.place.buffer is not SCRATCH]
            done = 0
            while done < operation.chunks:
                length = min(operation.chunks - done, longest or operation.chunks)
                for start in starts if self._copies > 1 else ():
                    length = min(length, self._run - (start + done) % self._run)
                *sources, target = (
                    Chunk(c.program, c.rank, Place(c.place.buffer, c.place.position + done))
                    for c in operands
                )
                pieces.append(
                    Operation(tuple(sources), target, operation[2], length, *operation[4:])
                )
                done += length
        return pieces

    def copy(self, schedule: Schedule) -> Schedule:
        collective = schedule.collective
        if self._copies == 1:
            return schedule
        if isinstance(collective, Tabulated):
            sizes = tuple((i * self._copies, o * self._copies) for i, o in collective.sizes)
            results = self._results(collective, self._run)
            per_loop = collective.per_loop * self._copies
            collective = replace(collective, sizes=sizes, results=results, per_loop=per_loop)
        else:
            collective = replace(collective, parts=collective.parts * self._copies)
        channels = schedule.channels()
        lanes = tuple(self._copy_lanes(own, channels) for own in schedule.lanes)
        return replace(schedule, collective=collective, lanes=lanes)

    def _results(self, table: Tabulated, run: int) -> dict[Spot, dict[Spot, int]]:
        return {
            (rank, self._position(position, copy, run)): {
                (giver, self._position(given, copy, run)): n for (giver, given), n in inputs.items()
            }
            for (rank, position), inputs in table.results.items()
            for copy in range(self._copies)
        }

    def _position(self, position: int, copy: int, run: int) -> int:
        number, offset = divmod(position, run)
        return (number * self._copies + copy) * run + offset

    def _copy_lanes(self, own: tuple[Lane, ...], channels: int) -> tuple[Lane, ...]:
        scratch = scratch_chunks(own)

        def moved(operand: _Operand, copy: int) -> _Operand:
            if isinstance(operand, Wire | Back):
                return type(operand)(operand.peer, channels * copy + operand.channel)
            if operand.buffer is SCRATCH:
                return Place(SCRATCH, scratch * copy + operand.position)
            return Place(operand.buffer, self._position(operand.position, copy, self._run))

        def copied(step: Step, copy: int) -> Step:
            return Step(
                step.action,
                tuple([moved(source, copy) for source in step.sources]),
                tuple([moved(target, copy) for target in step.targets]),
                tuple([(lane * self._copies + copy, index) for lane, index in step.after]),
                step.chunks,
                step.origin,
            )

        return tuple(
            tuple([copied(step, copy) for step in lane])
            for lane in own
            for copy in range(self._copies)
        )
