"""Which chunks there are, and how much of each a rank has at each time."""

from collections import Counter
from typing import NamedTuple

from plait.compiler.verifier import analyze
from plait.compiler.verifier.expressions import Expression, Piece
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.values import find_contents
from plait.errors import name_ranks
from plait.language.bundles import bits
from plait.language.collectives import AllToAll
from plait.language.places import INPUT, OUTPUT, Buffer
from plait.language.tabulated import Tabulated
from plait.simulator import Simulation
from plait.visualize.markup import PALETTE


class Chunk(NamedTuple):
    name: str
    colour: str
    contributors: int  # How many it has when it is finished.


class Load(NamedTuple):
    """A chunk as some step moves it."""

    chunk: Chunk
    ranks: int  # The contributors so far, as a mask.

    @property
    def share(self) -> float:
        return self.ranks.bit_count() / self.chunk.contributors

    def __str__(self) -> str:
        ranks = name_ranks(bits(self.ranks))
        if self.share < 1:
            return f"partial sum of {ranks} ({self.ranks.bit_count()} of {self.chunk.contributors})"
        return f"sum of {ranks}" if self.chunk.contributors > 1 else f"from {ranks}"


class Gain(NamedTuple):
    time: float
    rank: int
    load: Load
    share: float  # Of all contributions to all slices.
    slices: int  # How many have come as far as `load`.


class Chunks:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._collective = simulation, simulation.schedule.collective
        self._is_table = isinstance(self._collective, Tabulated)
        ranks = range(self._collective.ranks)
        self._counts = Counter(b for r in ranks for b in set(self._collective.input_blocks(r)))
        self._known: dict[object, Chunk] = {}
        self.inputs = [self._buffer(rank, INPUT) for rank in ranks]
        self.outputs = [self._buffer(rank, OUTPUT) for rank in ranks]
        schedule = simulation.schedule
        contents = find_contents(Graph(schedule), analyze(schedule).order, schedule.cells())
        self.loads = [[self._load(each) for each in step] for step in contents]

    def in_order(self) -> list[Chunk]:
        return list(self._known.values())

    def gains(self) -> list[Gain]:
        """In order of time. A rank counts as having the fullest sum that any step of its made."""
        simulation, slices = self._simulation, self._simulation.slices
        ranks = [site.rank for site, _ in simulation.schedule.steps()]
        gains, counts = [], {}
        for rank, chunks in enumerate(self.inputs):
            for load in (Load(chunk, 1 << rank) for chunk in chunks):
                counts[rank, load.chunk] = [1] * slices
                gains.append(Gain(-1.0, rank, load, load.share, slices))
        for task in sorted(range(len(simulation.ends)), key=simulation.ends.__getitem__):
            slice, node = divmod(task, len(ranks))
            for load in self.loads[node]:
                had = counts.setdefault((ranks[node], load.chunk), [0] * slices)
                if (count := load.ranks.bit_count()) > had[slice]:
                    had[slice] = count
                    share = sum(had) / (slices * load.chunk.contributors)
                    gains.append(Gain(simulation.ends[task], ranks[node], load, share, slice + 1))
        return gains

    def _buffer(self, rank: int, buffer: Buffer) -> list[Chunk]:
        blocks, parts = self._collective.blocks(rank, buffer), range(self._collective.parts)
        if not self._is_table:
            return [self._of_piece(Piece(block, part)) for block in blocks for part in parts]
        inputs = self._collective.chunks(rank, INPUT) if buffer is INPUT else 0
        return [self._of_input(rank, position) for position in range(inputs)]

    def _load(self, value: Expression) -> Load:
        if not self._is_table:
            return Load(self._of_piece(value.piece), value.ranks)
        if not value.depth:
            return Load(self._of_input(*value.operands), value.ranks)
        # With no contract, nothing says which sums are on the way to others.
        chunk = Chunk(f"s{len(self._known)}", PALETTE[-1], value.ranks.bit_count())
        return Load(self._known.setdefault(value, chunk), value.ranks)

    def _of_input(self, rank: int, position: int) -> Chunk:
        chunk = Chunk(f"{rank}.{position}", PALETTE[rank % len(PALETTE)], 1)
        return self._known.setdefault((rank, position), chunk)

    def _of_piece(self, piece: Piece) -> Chunk:
        if piece not in self._known:
            hue, name = piece.block, str(piece.block)
            if isinstance(self._collective, AllToAll):
                hue, receiver = divmod(piece.block, self._collective.ranks)
                name = f"{hue}>{receiver}"
            if len(self._counts) == 1:
                hue, name = piece.part, str(piece.part)
            elif self._collective.parts > 1:
                name += f".{piece.part}"
            self._known[piece] = Chunk(name, PALETTE[hue % len(PALETTE)], self._counts[piece.block])
        return self._known[piece]
