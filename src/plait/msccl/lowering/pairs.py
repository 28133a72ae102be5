"""Rewrite operations into those that a loader has."""

from collections.abc import Iterable, Iterator
from itertools import count, islice

from plait.language.cells import cells_in_one_array
from plait.language.places import INPUT, SCRATCH, Place
from plait.language.program import ANY, Chunk, Operation, Program


def in_pairs(program: Program) -> list[Operation]:
    """Leaves copies, `target = target + local`, and `target = local + remote`.

    The order of a sum stays, but its first two operands may swap, which changes no bit.
    """
    spare, cells = _spare_positions(program.operations), cells_in_one_array(program.collective)
    pairs: list[Operation] = []

    def cell(chunk: Chunk) -> int:
        return cells[chunk.rank][chunk.place.buffer] + chunk.place.position

    def meet(one: Chunk, other: Chunk) -> bool:
        return abs(cell(one) - cell(other)) < operation.chunks

    def put(sources: tuple[Chunk, ...], target: Chunk | None = None) -> Chunk:
        target = target or Chunk(
            program, rank, Place(SCRATCH, min(islice(spare, operation.chunks)))
        )
        if sources != (target,):
            pairs.append(operation._replace(sources=sources, target=target))
        return target

    for operation in program.operations:
        sources, target = operation.sources, operation.target
        rank = target.rank
        if len(sources) == 1:
            if sources[0].rank != rank or sources[0].place != target.place:
                pairs.append(operation)
        elif len(sources) == 2 and sources[0].rank == rank != sources[1].rank:
            pairs.append(operation)
        elif len(sources) == 2 and sources[0].rank != rank == sources[1].rank:
            pairs.append(Operation(sources[::-1], *operation[1:]))
        elif len(sources) == 2 and sources[0] == target:
            pairs.append(operation)
        else:
            # All messages come first, so that none has to wait for an addition.
            first, second, *later = (s if s.rank == rank else put((s,)) for s in sources)
            if meet(second, target):
                first, second = second, first
            is_needed = any(meet(each, target) for each in later) or (
                meet(second, target) and first != target
            )
            total = put((first,), None if is_needed else target)
            for operand in (second, *later):
                put((total, operand), total)
            put((total,), target)
    return pairs


def copy_inputs_first(operations: list[Operation]) -> list[Operation]:
    """Then the output may be written over the input at any time."""
    start = next(_spare_positions(operations))
    copies: dict[Chunk, Operation] = {}

    def copy_of(chunk: Chunk, operation: Operation) -> Chunk:
        if chunk.place.buffer is not INPUT:
            return chunk
        for position in range(chunk.place.position, chunk.place.position + operation.chunks):
            source = Chunk(chunk.program, chunk.rank, Place(INPUT, position))
            target = Chunk(chunk.program, chunk.rank, Place(SCRATCH, start + position))
            copies.setdefault(source, Operation((source,), target, ANY, origin=operation.origin))
        return copies[chunk].target

    rest = [op._replace(sources=tuple(copy_of(s, op) for s in op.sources)) for op in operations]
    return [*copies.values(), *rest]


def _spare_positions(operations: Iterable[Operation]) -> Iterator[int]:
    """Looks at the operations only when a position is first asked for."""
    operands = ((c.place, op.chunks) for op in operations for c in (*op.sources, op.target))
    ends = (place.position + chunks for place, chunks in operands if place.buffer is SCRATCH)
    yield from count(max(ends, default=0))
