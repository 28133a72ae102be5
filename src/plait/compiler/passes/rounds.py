"""Sort a program's operations into rounds, each as early as it can run."""

from plait.language.cells import Cells
from plait.language.places import INPUT, OUTPUT
from plait.language.program import Operation
from plait.language.schedule import Connection


def find_rounds(
    operations: list[Operation], cells: Cells, overlaid: Cells, is_ordered: bool
) -> list[list[Operation]]:
    """Within a round, no operation touches what another writes, and no two share a connection.

    The program means `cells`. Where they are `overlaid` instead, an input that the program reads
    before it writes the output over it is still read no later than that.
    """
    shadows = [
        own[OUTPUT] + same[INPUT] - same[OUTPUT] for own, same in zip(cells, overlaid, strict=True)
    ]
    if cells == overlaid:
        shadows.clear()
    if is_ordered:
        return _sort(operations, cells, shadows, {})
    # Shallow operations choose first, or a ring's second chunk would queue behind all of its first.
    by_depth = _sort(operations, cells, shadows, None)
    if not any(map(_shares_a_connection, by_depth)):
        return by_depth
    return _sort([each for depth in by_depth for each in depth], cells, shadows, {})


def find_depths(operations: list[Operation], cells: Cells) -> list[list[Operation]]:
    """The rounds if a connection could carry any number of messages in one."""
    return _sort(operations, cells, [], None)


def _shares_a_connection(operations: list[Operation]) -> bool:
    used = [
        (source.rank, operation.target.rank, operation.channel)
        for operation in operations
        for source in operation.sources
        if source.rank != operation.target.rank
    ]
    return len(set(used)) < len(used)


def _sort(
    operations: list[Operation],
    cells: Cells,
    shadows: list[int],
    free: dict[Connection, int] | None,
) -> list[list[Operation]]:
    """`readable`, `writable` and `free` hold first rounds. Without `free`, wires have no limit."""
    readable: dict[int, int] = {}
    writable: dict[int, int] = {}
    rounds: list[list[Operation]] = []
    # This loop is much of a compilation's time, and so compares where it could call `max`.
    for operation in operations:
        sources, target, channel, chunks, _, _, _ = operation
        rank, place = target.rank, target.place
        first = cells[rank][place.buffer] + place.position
        written = range(first, first + chunks) if chunks > 1 else (first,)
        turn = 0
        for cell in written:
            if (earliest := writable.get(cell, 0)) > turn:
                turn = earliest
        read: list[int] = []
        for source in sources:
            first = cells[source.rank][source.place.buffer] + source.place.position
            read += range(first, first + chunks) if chunks > 1 else (first,)
            if free and (earliest := free.get((source.rank, rank, channel), 0)) > turn:
                turn = earliest
        for cell in read:
            if (earliest := readable.get(cell, 0)) > turn:
                turn = earliest

        for cell in read:
            if writable.get(cell, 0) <= turn:
                writable[cell] = turn + 1
        for cell in written:
            readable[cell] = writable[cell] = turn + 1
        for source in sources if free is not None or shadows else ():
            if free is not None and source.rank != rank:
                free[source.rank, rank, channel] = turn + 1
            if shadows and source.place.buffer is INPUT:
                first = shadows[source.rank] + source.place.position
                for cell in range(first, first + chunks):
                    writable[cell] = max(writable.get(cell, 0), turn)
        if turn == len(rounds):
            rounds.append([])
        rounds[turn].append(operation)
    return rounds
