"""Keep a chunk from entering a group of ranks twice over slow links."""

from collections.abc import Sequence

from plait.synthesis.fast.ways import Way

_SLOWER = 1.5  # Ways within this factor count as equally fast.


class Islands:
    """For each speed but the highest, an *island* is the ranks that faster ways join."""

    def __init__(self, ranks: int, ways: list[Way], has: Sequence[int]) -> None:
        self._level: dict[int, int] = {}  # By a way's `busy`. The fastest ways have none.
        limits: list[float] = []
        for busy in sorted({way.busy for way in ways}):
            if not limits or busy > limits[-1]:
                limits.append(busy * _SLOWER)
            self._level[busy] = len(limits) - 2
        busy_of = {way[:2]: way.busy for way in ways} if limits[1:] else {}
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

    def is_detour(self, way: Way) -> bool:
        level = self._level[way.busy]
        return level >= 0 and self._island[level][way.sender] == self._island[level][way.receiver]

    def news(self, way: Way, chunks: int) -> int:
        """Those that are worth sending this way."""
        if (level := self._level[way.busy]) < 0 or self.is_detour(way):
            return chunks
        return chunks & ~self._seen[level][self._island[level][way.receiver]]

    def send(self, way: Way, chunk: int) -> None:
        """Faster ways do not count on it until it has arrived."""
        self._mark(way.receiver, chunk, max(self._level[way.busy], 0))

    def arrive(self, rank: int, chunk: int) -> None:
        self._mark(rank, chunk, 0)

    def _mark(self, rank: int, chunk: int, first: int) -> None:
        for level in range(first, len(self._seen)):
            self._seen[level][self._island[level][rank]] |= 1 << chunk
