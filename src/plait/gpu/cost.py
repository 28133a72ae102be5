"""The cost model for kernels: batches on thread blocks, and messages queueing on links.

Times are in seconds. The constants were fitted to the times of the candidates for four collectives,
on 2, 4 and 8 ranks that shared an H100 and left it memory bandwidth to spare. The error was 7%.
One GPU has no links, so those are as the topology states them.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from plait.compiler.plan import Protocol
from plait.compiler.verifier.graph import Graph
from plait.gpu import layout
from plait.gpu.table import share_rows
from plait.gpu.variants import Variant
from plait.language.schedule import Wire
from plait.topology import Topology


class _Prices(NamedTuple):
    batch: float  # With nothing to move.
    fence: float  # After a batch that sends.
    round: float  # Of its loop,
    operand: float  # and in that for each operand of a step.
    byte: float  # For a block to load or store it.


_LAUNCH = 1.7e-6  # In a graph.
_PRICES = {
    Protocol.ll: _Prices(batch=0.9e-6, fence=0, round=0.23e-6, operand=0.12e-6, byte=1 / 130e9),
    Protocol.simple: _Prices(batch=1.65e-6, fence=0.8e-6, round=0, operand=0.11e-6, byte=1 / 110e9),
}
# Quantizing is bound by its instructions, and takes over three times as long as moving.
_CONVERTING = _PRICES[Protocol.simple]._replace(round=0.53e-6, operand=0.26e-6, byte=0)


class _Batch(NamedTuple):
    lane: tuple[int, int]  # With its rank.
    prices: _Prices
    rows: int  # Of the step that has the fewest.
    accesses: int  # Of a thread, in a round.
    operands: list[int]  # Of each step.
    sends: list[tuple[int, list[int], float]]  # Each receiving step, its route, and the latency.

    def moving_time(self, slice_bytes: float) -> float:
        prices = self.prices
        rounds = math.ceil(slice_bytes / (self.rows * self.accesses * layout.ROW_ACCESS_BYTES))
        each = prices.round + max(self.operands) * prices.operand
        return rounds * each + slice_bytes * sum(self.operands) * prices.byte


class Model:
    """Of one schedule. `wire` is the bytes on a link for each of the caller's."""

    def __init__(
        self,
        graph: Graph,
        batches: Sequence[range],
        variant: Variant,
        topology: Topology,
        wire: float,
    ) -> None:
        self._graph, self._order, self._variant = graph, batches, variant
        self._topology, self._links, self._wire = topology, topology.links or (), wire

    @cached_property
    def access_bytes(self) -> int:
        """The longest slice that every batch moves with one access of each thread."""
        return min((batch.rows for batch in self._batches), default=1) * layout.ROW_ACCESS_BYTES

    def time(self, slice_bytes: float, channels: int, turns: int) -> float:
        """Two turns are followed, and the later ones take as long as the second."""
        lanes: dict[tuple[int, int], float] = defaultdict(float)  # When each is free.
        links: dict[int, float] = defaultdict(float)
        ends = []
        for _ in range(min(turns, 2)):
            arrivals: dict[int, float] = defaultdict(float)  # By receiving step.
            for nodes, batch in zip(self._order, self._batches, strict=True):
                start = max(lanes[batch.lane], *(arrivals[node] for node in nodes))
                start += batch.prices.batch
                end = start + batch.moving_time(slice_bytes)
                # All channels send at once, and a link carries one rank's messages after another's.
                for link in (link for _, route, _ in batch.sends for link in route):
                    busy = slice_bytes * channels * self._wire / self._links[link].bandwidth
                    links[link] = max(links[link], start) + busy
                    end = max(end, links[link])
                lanes[batch.lane] = end = end + batch.prices.fence * bool(batch.sends)
                for receiver, _, latency in batch.sends:
                    arrivals[receiver] = max(arrivals[receiver], end + latency)
            ends.append(max(lanes.values(), default=0.0))
        return _LAUNCH + ends[0] + (turns - 1) * (ends[-1] - ends[0])

    @cached_property
    def _batches(self) -> list[_Batch]:
        graph, variant = self._graph, self._variant
        sends = defaultdict(list)
        for send, receive in graph.messages():
            ranks = graph.sites[send].rank, graph.sites[receive].rank
            route = list(self._topology.routes.between(*ranks) or ())
            sends[send].append((receive, route, sum(self._links[k].latency for k in route)))
        batches = []
        for nodes in self._order:
            steps = [graph.steps[node] for node in nodes]
            operands = [len(step.sources) + len(step.targets) for step in steps]
            sources = len(steps[0].sources)
            converts = variant.precision and any(
                isinstance(each, Wire) for step in steps for each in step.sources + step.targets
            )
            loop = variant.computing if sources > 1 or converts else variant.copying
            rows = min(share_rows(operands, layout.ROWS[variant.protocol]))
            batches.append(
                _Batch(
                    graph.sites[nodes[0]][:2],
                    _CONVERTING if converts else _PRICES[variant.protocol],
                    rows,
                    loop.accesses,
                    operands,
                    [message for node in nodes for message in sends[node]],
                )
            )
        return batches
