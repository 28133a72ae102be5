"""Route the chunks of an all-to-all, each of which has one receiver.

A link's price rises steeply with its load. Every chunk takes the cheapest path, and in later passes
is taken up and routed again among the others.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable
from heapq import heappop, heappush

from plait.synthesis.fast.edges import Edge
from plait.synthesis.moves import Move

_STEEPNESS = (2, 4, 8, 16)  # For each pass: the busiest link costs e to that power more.
_SEARCH_WORK = 400_000  # Edges looked at in a pass. Past it, one search serves several receivers.


def route(
    ranks: int, edges: list[Edge], parts: int, seed: int, report: Callable[[float], None]
) -> list[Move]:
    leaving: list[list[Edge]] = [[] for _ in range(ranks)]
    for edge in edges:
        leaving[edge.sender].append(edge)
    shares = max(min(_SEARCH_WORK // max(len(edges) * ranks * parts, 1), ranks), 1)
    batches = [
        (s, part, share) for s in range(ranks) for part in range(parts) for share in range(shares)
    ]
    random.Random(seed).shuffle(batches)
    paths: dict[int, list[Edge]] = {}  # By chunk.
    loads: dict[int, int] = defaultdict(int)

    def carry(path: list[Edge], sign: int) -> None:
        for edge in path:
            for link, busy in edge.loads:
                loads[link] += sign * busy

    # While the links are still empty, this stands in for the busiest one's load.
    least = min(
        (edge.busy * ranks * parts / 4 + (edge.time - edge.busy) * ranks for edge in edges),
        default=1,
    )
    for number, steepness in enumerate(_STEEPNESS):
        for done, (sender, part, share) in enumerate(batches):
            report((number + done / len(batches)) / len(_STEEPNESS))
            chunks = {r: (sender * ranks + r) * parts + part for r in range(share, ranks, shares)}
            chunks.pop(sender, None)
            for chunk in chunks.values():
                carry(paths.get(chunk, []), -1)
            scale = steepness / max([least, *loads.values()])
            tree = _cheapest(sender, leaving, loads, scale)
            for receiver, chunk in chunks.items():
                path = paths[chunk] = []
                while receiver != sender:
                    path.insert(0, tree[receiver])
                    receiver = path[0].sender
                carry(path, 1)

    # A link first sends what is there from the start, and of that what has farthest to go.
    hops = sorted(
        (hop, -len(path), chunk % parts, (edge.receiver - edge.sender) % ranks, chunk, edge[:2])
        for chunk, path in paths.items()
        for hop, edge in enumerate(path)
    )
    return [Move(chunk, *ends) for *_, chunk, ends in hops]


def _cheapest(
    sender: int, leaving: list[list[Edge]], loads: dict[int, int], scale: float
) -> dict[int, Edge]:
    """The last edge on the path to each rank."""
    prices: dict[int, float] = {}
    best, tree, frontier = {sender: 0.0}, dict[int, Edge](), [(0.0, sender)]
    while frontier:
        cost, rank = heappop(frontier)
        if cost > best[rank]:
            continue
        for edge in leaving[rank]:
            # A latency as long as the whole exchange is as bad as the busiest link.
            total = cost + math.expm1(min(scale * (edge.time - edge.busy), 500)) / scale
            for link, busy in edge.loads:
                if link not in prices:  # What it adds to the sum of all links' exponentials.
                    before, after = (min(scale * n, 500) for n in (loads[link], loads[link] + busy))
                    prices[link] = busy + (math.exp(after) - math.exp(before)) / scale
                total += prices[link]
            if total < best.get(edge.receiver, math.inf):
                best[edge.receiver], tree[edge.receiver] = total, edge
                heappush(frontier, (total, edge.receiver))
    return tree
