"""The cost model for kernels: batches on thread blocks, and messages queueing on links.

Times are in seconds. The constants are estimates from the compiled code and from published
latencies of an H100.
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

_BATCH = {Protocol.ll: 1.0e-6, Protocol.simple: 1.3e-6}  # With nothing to move.
_FENCE = {Protocol.ll: 0.0, Protocol.simple: 1.5e-6}  # After a batch that sends.
_ROUND_TRIP = 0.3e-6  # For the loads that a thread has in flight together.
_BYTE = {Protocol.ll: 1 / 50e9, Protocol.simple: 1 / 100e9}  # For a block to load or store it.


class _Batch(NamedTuple):
    lane: tuple[int, int]  # With its rank.
    rows: int
    round_bytes: int  # Of each slice, that one round of its loop moves.
    round_trips: int  # In such a round.
    operands: int
    sends: list[tuple[int, list[int], float]]  # Each receiving step, its route, and the latency.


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
        protocol = self._variant.protocol
        lanes: dict[tuple[int, int], float] = defaultdict(float)  # When each is free.
        links: dict[int, float] = defaultdict(float)
        ends = []
        for _ in range(min(turns, 2)):
            arrivals: dict[int, float] = defaultdict(float)  # By receiving step.
            for nodes, batch in zip(self._order, self._batches, strict=True):
                start = max(lanes[batch.lane], *(arrivals[node] for node in nodes))
                start += _BATCH[protocol]
                rounds = math.ceil(slice_bytes / batch.round_bytes)
                end = start + rounds * batch.round_trips * _ROUND_TRIP
                end += slice_bytes * batch.operands * _BYTE[protocol]
                # All channels send at once, and a link carries one rank's messages after another's.
                for link in (link for _, route, _ in batch.sends for link in route):
                    busy = slice_bytes * channels * self._wire / self._links[link].bandwidth
                    links[link] = max(links[link], start) + busy
                    end = max(end, links[link])
                lanes[batch.lane] = end = end + _FENCE[protocol] * bool(batch.sends)
                for receiver, _, latency in batch.sends:
                    arrivals[receiver] = max(arrivals[receiver], end + latency)
            ends.append(max(lanes.values(), default=0.0))
        return ends[0] + (turns - 1) * (ends[-1] - ends[0])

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
                    rows,
                    rows * loop.accesses * layout.ROW_ACCESS_BYTES,
                    math.ceil(sources / (1 + loop.ahead)),
                    sum(operands),
                    [message for node in nodes for message in sends[node]],
                )
            )
        return batches
