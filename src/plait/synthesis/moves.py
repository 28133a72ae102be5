"""What a search finds: moves of chunks over links. They are written out as an ordinary program."""

from collections.abc import Sequence
from typing import NamedTuple

from plait.language.collectives import Collective
from plait.language.places import INPUT, OUTPUT, SCRATCH
from plait.language.program import Chunk, Program
from plait.topology import Topology


class Move(NamedTuple):
    """`chunk` is `block * parts + part`. In an all-reduce, which has one block, it is the part."""

    chunk: int
    sender: int
    receiver: int
    adds: bool = False  # The receiver adds it to its own version of the chunk.


def backwards(moves: Sequence[Move]) -> list[Move]:
    """What spreads a chunk against the routes sums it towards its origin along them."""
    return [Move(move.chunk, move.receiver, move.sender, adds=True) for move in reversed(moves)]


def write_program(
    name: str, collective: Collective, topology: Topology, moves: Sequence[Move]
) -> Program:
    """`moves` are in an order in which they can start, which every connection keeps."""
    program = Program(collective, name, topology)
    program.is_ordered, program.fuses = True, False
    parts = collective.parts
    inputs, outputs = (
        [
            {block: at for at, block in enumerate(collective.blocks(r, buffer))}
            for r in program.ranks
        ]
        for buffer in (INPUT, OUTPUT)
    )
    latest: dict[tuple[int, int], Chunk] = {}

    def version(rank: int, chunk: int) -> Chunk:
        block, part = divmod(chunk, parts)
        return latest.get((rank, chunk)) or program.chunk(
            rank, INPUT, inputs[rank][block] * parts + part
        )

    def home(rank: int, chunk: int) -> Chunk:
        block, part = divmod(chunk, parts)
        if block in outputs[rank]:
            return program.chunk(rank, OUTPUT, outputs[rank][block] * parts + part)
        return program.chunk(rank, SCRATCH, chunk)

    for chunk, sender, receiver, adds in moves:
        sources = [version(receiver, chunk)] if adds else []
        sources.append(version(sender, chunk))
        latest[receiver, chunk] = program.reduce(sources, into=home(receiver, chunk))
    for rank in program.ranks:
        for block in outputs[rank].keys() & inputs[rank].keys():
            for chunk in range(block * parts, (block + 1) * parts):
                if (rank, chunk) not in latest:
                    program.reduce([version(rank, chunk)], into=home(rank, chunk))
    return program
