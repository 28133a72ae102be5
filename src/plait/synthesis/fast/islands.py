"""Keep a chunk from entering a group of ranks twice over slow links."""

from collections.abc import Sequence

from plait.synthesis.fast.edges import Edge

_SLOWER = 1.5  # Edges within this factor count as equally fast.


class Islands:
    """For each speed but the highest, an *island* is the ranks that faster edges join."""

    def __init__(self, ranks: int, edges: list[Edge], has: Sequence[int]) -> None:
        self._level: dict[int, int] = {}  # By an edge's `busy`. The fastest edges have none.
        limits: list[float] = []
        for busy in sorted({edge.busy for edge in edges}):
            if not limits or busy > limits[-1]:
                limits.append(busy * _SLOWER)
            self._level[busy] = len(limits) - 2
        busy_of = {edge[:2]: edge.busy for edge in edges} if limits[1:] else {}
        self._island: list[list[int]] = []  # By level and rank.
        self._seen: list[list[int]] = []  # By level and island: chunks that are there, or coming.
        island = list(range(ranks))
        for limit in limits[:-1]:
            for (a, b), busy in busy_of.items():
                if island[a] != island[b] and max(busy, busy_of.get((b, a), limit + 1)) <= limit:
                    old, new = island[b], island[a]
                    island = [new if each == old else each for each in island]
            self._island.append(island)
            self._seen.append([0] * ranks)
            for rank, chunks in enumerate(has):
                self._seen[-1][island[rank]] |= chunks

    def is_detour(self, edge: Edge) -> bool:
        level = self._level[edge.busy]
        return level >= 0 and self._island[level][edge.sender] == self._island[level][edge.receiver]

    def news(self, edge: Edge, chunks: int) -> int:
        """Those that are worth sending over this edge."""
        if (level := self._level[edge.busy]) < 0 or self.is_detour(edge):
            return chunks
        return chunks & ~self._seen[level][self._island[level][edge.receiver]]

    def send(self, edge: Edge, chunk: int) -> None:
        """Faster edges do not count on it until it has arrived."""
        self._mark(edge.receiver, chunk, max(self._level[edge.busy], 0))

    def arrive(self, rank: int, chunk: int) -> None:
        self._mark(rank, chunk, 0)

    def _mark(self, rank: int, chunk: int, first: int) -> None:
        for level in range(first, len(self._seen)):
            self._seen[level][self._island[level][rank]] |= 1 << chunk
