"""Turn a program's operations into steps and messages, each at the earliest tick it can have."""

from plait.compiler.rounds import find_rounds
from plait.compiler.timeline import Draft, Timeline
from plait.language.cells import cells_apart, cells_overlaid
from plait.language.places import SCRATCH, Place
from plait.language.program import Chunk, Operation, Program
from plait.language.schedule import Source, Wire


def make_messages(program: Program) -> Timeline:
    """An operation runs on its target's rank at an odd tick, and its sends on the tick before."""
    cells = cells_apart(program.collective), cells_overlaid(program.collective)
    drafts = []
    for turn, operations in enumerate(
        find_rounds(_one_message_each(program), *cells, program.is_ordered)
    ):
        for operation in operations:
            rank, channel = operation.target.rank, operation.channel
            sources: list[Source] = []
            for chunk in operation.sources:
                if chunk.rank == rank:
                    sources.append(chunk.place)
                else:
                    drafts.append(Draft(chunk.rank, 2 * turn, [chunk.place], [Wire(rank, channel)]))
                    sources.append(Wire(chunk.rank, channel))
            drafts.append(Draft(rank, 2 * turn + 1, sources, [operation.target.place]))
    drafts.sort(key=lambda draft: draft.tick)
    return Timeline(program.name, program.collective, drafts)


def _one_message_each(program: Program) -> list[Operation]:
    """A step takes one message from each connection, so further ones come through scratch first."""
    chunks = [c for op in program.operations for c in (*op.sources, op.target)]
    spare = 1 + max((c.place.position for c in chunks if c.place.buffer is SCRATCH), default=-1)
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
                operations.append(Operation((chunk,), sources[-1], operation.channel))
                spare += 1
            else:
                sources.append(chunk)
                peers.add(chunk.rank)
        operations.append(operation._replace(sources=tuple(sources)))
    return operations
