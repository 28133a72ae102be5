"""Join operations on neighbouring chunks, so that they travel as one message, or split them."""

from collections import defaultdict
from copy import copy

from plait.compiler.passes.rounds import find_depths
from plait.language.cells import Cells, cells_overlaid
from plait.language.places import Place
from plait.language.program import Chunk, Operation, Program


def has_ranges(program: Program) -> bool:
    return any(operation.chunks > 1 for operation in program.operations)


def split_ranges(program: Program) -> Program:
    """An operation for each chunk. Only those can be lent, quantized or divided among channels."""
    if not has_ranges(program):
        return program

    def shifted(chunk: Chunk, by: int) -> Chunk:
        return Chunk(program, chunk.rank, Place(chunk.place.buffer, chunk.place.position + by))

    return _with(
        program,
        [
            each._replace(
                sources=tuple(shifted(source, by) for source in each.sources),
                target=shifted(each.target, by),
                chunks=1,
            )
            for each in program.operations
            for by in range(each.chunks)
        ],
    )


def join_neighbours(program: Program) -> Program:
    """Join operations that can run in the same round, if all their operands are neighbours.

    A joined chunk cannot go on before the others have come. So nothing is joined if long chunks
    would then take longer, as in a pipeline, nor in a program that has chosen its messages' order.
    """
    operations = program.operations
    if program.is_ordered or _messages(_joined(operations)) == _messages(operations):
        return program
    # Operations that conflict in place keep their order too.
    cells = cells_overlaid(program.collective)
    # A rank that divides what it has sends as early as it can, and one that collects as late.
    earliest = find_depths(operations, cells)
    latest = [depth[::-1] for depth in reversed(find_depths(operations[::-1], cells))]
    apart = [[each for depth in rounds for each in depth] for rounds in (earliest, latest)]
    joined = [
        [each for depth in rounds for each in _joined(depth)] for rounds in (earliest, latest)
    ]
    link_per_peer = bool(program.topology.sides)  # A mesh or a torus.
    limit = min(_duration(each, cells, link_per_peer) for each in apart)
    joined = [each for each in joined if _duration(each, cells, link_per_peer) <= limit]
    best = min([operations, *joined], key=_messages)
    return program if best is operations else _with(program, best)


def _with(program: Program, operations: list[Operation]) -> Program:
    changed = copy(program)
    changed.operations = operations
    return changed


def _joined(operations: list[Operation]) -> list[Operation]:
    """For independent operations. Each run stands where its first chunk's did."""
    alike: dict[object, list[tuple[int, int]]] = defaultdict(list)
    for number, (sources, target, channel, *_) in enumerate(operations):
        buffer, position = target.place
        offsets = tuple([(s.rank, s.place.buffer, s.place.position - position) for s in sources])
        alike[target.rank, buffer, channel, offsets].append((position, number))
    lengths: dict[int, int] = {}  # By the first operation of a run.
    for members in alike.values():
        first, end = -1, -1
        for position, number in sorted(members):
            if position != end:
                first = number
            lengths[first] = lengths.get(first, 0) + operations[number].chunks
            end = position + operations[number].chunks
    return [operations[first]._replace(chunks=lengths[first]) for first in sorted(lengths)]


def _messages(operations: list[Operation]) -> int:
    return sum(source.rank != each.target.rank for each in operations for source in each.sources)


def _duration(operations: list[Operation], cells: Cells, link_per_peer: bool) -> int:
    """In chunks, if a link sends one at a time and in this order, and nothing else takes time."""
    ready: dict[int, int] = defaultdict(int)
    free: dict[tuple[int, int], int] = defaultdict(int)

    def cells_of(chunk: Chunk, count: int) -> range:
        first = cells[chunk.rank][chunk.place.buffer] + chunk.place.position
        return range(first, first + count)

    for sources, target, _, count, *_ in operations:
        end = 0
        for source in sources:
            there = max(ready[cell] for cell in cells_of(source, count))
            if source.rank != target.rank:
                link = source.rank, target.rank if link_per_peer else 0
                there = free[link] = max(there, free[link]) + count
            end = max(end, there)
        ready.update(dict.fromkeys(cells_of(target, count), end))
    return max(free.values(), default=0)
