"""The cost model for kernels: batches on thread blocks, and messages queueing on links.

Times are in seconds. The constants were fitted to the times of the candidates for four collectives,
on 2, 4 and 8 ranks that shared an H100 and left it memory bandwidth to spare. The error was 7%.
One GPU has no links, so those are as the topology states them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from plait.compiler.passes.batching import share_rows
from plait.compiler.plan import Precision, Protocol
from plait.compiler.verifier.graph import Graph
from plait.language.schedule import Wire
from plait.planner.quantization import Quantization
from plait.topology import Topology


@dataclass(frozen=True, eq=False)
class KernelLimits:
    """What the planner must know of the kernel. plait.gpu.limits has the values."""

    rows: Mapping[Protocol, int]  # Of a thread block, for each protocol that the kernel has.
    slice_bytes: Mapping[Protocol, int]
    row_access_bytes: int  # What a row moves with one access of each thread.
    accesses: Callable[[Protocol, Precision, bool], int]  # In a round, given whether it computes.
    operands: int  # Of a step.
    parts: int  # Of a block.
    connections: int  # From one rank to another.
    scratch_bytes: int

    @property
    def scratch_chunks(self) -> int:
        """On all channels together, in the shortest slices."""
        return self.scratch_bytes // min(self.slice_bytes.values())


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
    access_bytes: int  # What one access of each thread moves, in the step with the fewest rows.
    accesses: int  # Of a thread, in a round.
    operands: list[int]  # Of each step.
    sends: list[tuple[int, list[int], float]]  # Each receiving step, its route, and the latency.

    def moving_time(self, slice_bytes: float) -> float:
        prices = self.prices
        rounds = math.ceil(slice_bytes / (self.accesses * self.access_bytes))
        each = prices.round + max(self.operands) * prices.operand
        return rounds * each + slice_bytes * sum(self.operands) * prices.byte


class Model:
    """Of one schedule, whose `batches` are in an order in which they can run."""

    def __init__(
        self,
        graph: Graph,
        batches: Sequence[range],
        protocol: Protocol,
        topology: Topology,
        quantization: Quantization | None,
        limits: KernelLimits,
    ) -> None:
        self._graph, self._order, self._protocol, self._limits = graph, batches, protocol, limits
        self._topology, self._links = topology, topology.links or ()
        self._precision = quantization.precision if quantization else Precision.exact
        # The bytes on a link for each of the caller's. Half of an `ll` cell is its flag.
        self._wire = quantization.wire if quantization else 2 if protocol is Protocol.ll else 1

    @cached_property
    def access_bytes(self) -> int:
        """The longest slice that every batch moves with one access of each thread."""
        lengths = (batch.access_bytes for batch in self._batches)
        return min(lengths, default=self._limits.row_access_bytes)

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
        graph, protocol, limits = self._graph, self._protocol, self._limits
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
            converts = self._precision and any(
                isinstance(each, Wire) for step in steps for each in step.sources + step.targets
            )
            rows = min(share_rows(operands, limits.rows[protocol]))
            batches.append(
                _Batch(
                    graph.sites[nodes[0]][:2],
                    _CONVERTING if converts else _PRICES[protocol],
                    rows * limits.row_access_bytes,
                    limits.accesses(protocol, self._precision, sources > 1 or bool(converts)),
                    operands,
                    [message for node in nodes for message in sends[node]],
                )
            )
        return batches
