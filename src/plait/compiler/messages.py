"""Turn a program's operations into steps and messages, each at the earliest tick it can have."""

from collections import defaultdict

from plait.compiler.timeline import Draft, Timeline
from plait.language.places import SCRATCH, Place
from plait.language.program import Chunk, Operation, Program
from plait.language.schedule import Connection, Source, Wire


def make_messages(program: Program) -> Timeline:
    """An operation runs on its target's rank at an odd tick, and its sends on the tick before."""
    operations = _one_message_each(program)
    depths = _rounds(operations, share_connections=True)
    # Shallow operations choose first, or a ring's second chunk would queue behind all of its first.
    operations = [operations[i] for i in sorted(range(len(operations)), key=depths.__getitem__)]
    drafts = []
    for operation, turn in zip(operations, _rounds(operations, False), strict=True):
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


def _rounds(operations: list[Operation], share_connections: bool) -> list[int]:
    """The first round in which each operation may run, given those before it in the list."""
    readable: dict[tuple[int, Place], int] = defaultdict(int)
    writable: dict[tuple[int, Place], int] = defaultdict(int)
    free: dict[Connection, int] = defaultdict(int)
    rounds = []
    for sources, target, channel in operations:
        read = [(chunk.rank, chunk.place) for chunk in sources]
        written = (target.rank, target.place)
        used = [
            (chunk.rank, target.rank, channel)
            for chunk in sources
            if chunk.rank != target.rank and not share_connections
        ]
        turn = max(writable[written], *(readable[r] for r in read), *(free[c] for c in used))
        for place in read:
            writable[place] = max(writable[place], turn + 1)
        readable[written] = writable[written] = turn + 1
        for connection in used:
            free[connection] = turn + 1
        rounds.append(turn)
    return rounds
