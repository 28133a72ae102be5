"""Rings and direct sends. Where all ranks share switches, they are often as good as it gets."""

from collections.abc import Iterator, Sequence

from plait.synthesis.moves import Move


def spreads(ranks: int, origins: Sequence[int]) -> Iterator[list[Move]]:
    """One way around the ring, both ways, and from each origin straight to all."""
    yield _around(ranks, origins, ranks - 1, 0)
    yield _around(ranks, origins, ranks // 2, (ranks - 1) // 2)
    hops = range(1, ranks)
    yield [
        Move(k, origin, (origin + hop) % ranks) for hop in hops for k, origin in enumerate(origins)
    ]


def exchange(ranks: int) -> list[Move]:
    pairs = ((sender, (sender + hop) % ranks) for hop in range(1, ranks) for sender in range(ranks))
    return [Move(sender * ranks + receiver, sender, receiver) for sender, receiver in pairs]


def _around(ranks: int, origins: Sequence[int], up: int, down: int) -> list[Move]:
    return [
        Move(chunk, (origin + edge * hop) % ranks, (origin + edge * (hop + 1)) % ranks)
        for hop in range(up)
        for edge in ((1, -1) if hop < down else (1,))
        for chunk, origin in enumerate(origins)
    ]
