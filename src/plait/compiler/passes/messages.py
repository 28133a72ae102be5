"""Turn a program's operations into steps and messages, each at the earliest tick it can have."""

from collections import defaultdict

from plait.compiler.passes.rounds import find_rounds
from plait.compiler.passes.timeline import Draft, Timeline
from plait.language.cells import cells_apart, cells_overlaid
from plait.language.places import SCRATCH, Place
from plait.language.program import Chunk, Operation, Program
from plait.language.schedule import Source, Wire


def make_messages(program: Program) -> Timeline:
    """An operation runs on its target's rank at an odd tick, and its sends on the tick before."""
    cells = cells_apart(program.collective), cells_overlaid(program.collective)
    drafts: list[Draft] = []
    for turn, operations in enumerate(
        find_rounds(_one_message_each(program), *cells, program.is_ordered)
    ):
        sends: list[tuple[Draft, int]] = []
        stores = []
        for operation in operations:
            rank, channel = operation.target.rank, operation.channel
            sources: list[Source] = []
            for chunk in operation.sources:
                if chunk.rank == rank:
                    sources.append(chunk.place)
                else:
                    send = Draft(chunk.rank, 2 * turn, [chunk.place], [Wire(rank, channel)])
                    send.chunks = operation.chunks
                    sends.append((send, rank))
                    sources.append(Wire(chunk.rank, channel))
            stores.append(
                Draft(
                    rank, 2 * turn + 1, sources, [operation.target.place], chunks=operation.chunks
                )
            )
        if not program.is_ordered:  # Synthesis has chosen its order for the links that it knows.
            _rotate(sends, program.size)
        drafts += [send for send, _ in sends] + stores
    return Timeline(program.name, program.collective, drafts)


def _rotate(sends: list[tuple[Draft, int]], ranks: int) -> None:
    """Sort one tick's sends, each with its receiver, so that a rank starts at the next rank.

    In the order of a loop over ranks, all would send to rank 0 first and share its inbound link.
    A rank that shares no receiver keeps the order written: a tree feeds its largest subtree first.
    The sends only read, and each has a connection to itself, so their order changes no value.
    """
    senders: dict[int, set[int]] = defaultdict(set)
    for send, receiver in sends:
        senders[receiver].add(send.rank)
    rivals = {rank for group in senders.values() if len(group) > 1 for rank in group}

    def distance(entry: tuple[Draft, int]) -> int:
        send, receiver = entry
        return (receiver - send.rank) % ranks if send.rank in rivals else 0

    sends.sort(key=distance)


def _one_message_each(program: Program) -> list[Operation]:
    """A step takes one message from each connection, so further ones come through scratch first."""
    ends = [
        chunk.place.position + operation.chunks
        for operation in program.operations
        for chunk in (*operation.sources, operation.target)
        if chunk.place.buffer is SCRATCH
    ]
    spare = max(ends, default=0)
    operations = []
    for operation in program.operations:
        if operation.sources == (operation.target,):  # A copy onto itself.
            continue
        rank = operation.target.rank
        peers = set()
        sources = []
        for chunk in operation.sources:
            if chunk.rank != rank and chunk.rank in peers:
                sources.append(Chunk(program, rank, Place(SCRATCH, spare)))
                operations.append(
                    Operation((chunk,), sources[-1], operation.channel, operation.chunks)
                )
                spare += operation.chunks
            else:
                sources.append(chunk)
                peers.add(chunk.rank)
        operations.append(operation._replace(sources=tuple(sources)))
    return operations
