"""Write several chunks' moves so that each peer sends one message, wherever the chunks lie."""

from collections.abc import Iterator, Sequence

from plait.language.places import SCRATCH, places_from
from plait.language.program import Chunk, Program


def reduce_together(
    program: Program,
    moves: list[tuple[list[Chunk], Chunk]],
    channel: int,
    spare: Sequence[Iterator[int]],
) -> None:
    """Each move is its sources and its target, and has the same ranks as the others.

    Chunks that are not neighbours go through scratch, at the positions that `spare` gives by rank.
    """
    targets = [target for _, target in moves]
    rank = targets[0].rank

    def fresh(owner: int) -> list[Chunk]:
        return [program.chunk(owner, SCRATCH, next(spare[owner])) for _ in moves]

    def for_sending(chunks: list[Chunk]) -> list[Chunk]:
        if chunks[0].rank == rank or _are_neighbours(chunks):
            return chunks
        pairs = zip(chunks, fresh(chunks[0].rank), strict=True)
        return [program.reduce([chunk], into=place) for chunk, place in pairs]

    def received(chunks: list[Chunk]) -> list[Chunk]:
        if chunks[0].rank == rank:
            return chunks
        program.reduce([_whole(chunks)], into=_whole(places := fresh(rank)), channel=channel)
        return places

    operands = [for_sending(list(each)) for each in zip(*(s for s, _ in moves), strict=True)]
    if all(map(_are_neighbours, [targets, *operands])):
        into, sources = _whole(targets), list(map(_whole, operands))
        if not any(source.overlaps_partly(into) for source in sources):
            program.reduce(sources, into=into, channel=channel)
            return
    for target, *chunks in zip(targets, *map(received, operands), strict=True):
        program.reduce(chunks, into=target)


def _are_neighbours(chunks: list[Chunk]) -> bool:
    return [chunk.place for chunk in chunks] == places_from(chunks[0].place, len(chunks))


def _whole(chunks: list[Chunk]) -> Chunk:
    return Chunk(chunks[0].program, chunks[0].rank, chunks[0].place, len(chunks))
