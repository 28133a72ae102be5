"""Run a schedule in simulated time.

A step starts when its lane, its dependencies and its messages allow. Each link carries one message
at a time, in the order of arrival. A message flows through switches, and through ranks that only
route it, without stopping, so it takes the latencies of its links and the time of the slowest.

A real link interleaves packets, so a message to a busy receiver does not hold up the others. Here
the first link takes the message whose way is clear soonest. A transport's link does not: a socket
knows nothing of the way ahead, and its slices are short anyway.
"""

from collections import Counter
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from plait.compiler.verifier.graph import Graph
from plait.errors import VerificationError
from plait.language.places import Place
from plait.planner.cost.links import LINK_COSTS, LOCAL_BYTE, STEP, slowdown
from plait.simulator.results import CriticalPath, LinkUse, Message
from plait.topology import Topology
from plait.topology.links import Route
from plait.topology.transports import NETWORK_TRANSPORTS

# Besides what is on the wire, a connection holds this much, or the messages that it was proved for.
_WINDOW_BYTES = 256 << 10
_DISPATCH = 1 << 30  # As a hop: it comes after all else at the same time.


class _Send(NamedTuple):
    receive: int
    route: Route


class Run:
    """A *task* is one slice of one step: `slice * len(graph.steps) + node`."""

    def __init__(self, graph: Graph, topology: Topology, chunk_bytes: float, slices: int) -> None:
        self._graph, self._topology, self._slices = graph, topology, slices
        self._links, self._slice_bytes = topology.links or (), chunk_bytes / slices
        nodes = self._nodes = len(graph.steps)
        self._followers: list[list[int]] = [[] for _ in range(nodes)]  # As tasks, from slice 0.
        self._sends: list[list[_Send]] = [[] for _ in range(nodes)]
        self._work = [0.0] * nodes
        self._waiting: dict[int, list[int]] = {}  # Messages, by the first link of a longer route.
        self._paces = self._route_messages()  # Seconds for a byte, by link.
        self._missing = self._tie_steps()

        self.starts, self.ends = [0.0] * (nodes * slices), [0.0] * (nodes * slices)
        self.messages: list[Message] = []
        self._causes: list[int | Message | None] = [None] * (nodes * slices)
        self._free = [0.0] * len(self._links)
        self._promised = [0.0] * len(self._links)  # As `_free`, with the messages on their way.
        self._run()

    def _route_messages(self) -> list[float]:
        graph, flows = self._graph, Counter[int]()
        routes: dict[tuple[int, int], Route] = {}
        for (sender, receiver, channel), sends in graph.sends.items():
            if (route := routes.get((sender, receiver))) is None:
                if (route := self._topology.routes.between(sender, receiver)) is None:
                    raise VerificationError(
                        f"{self._topology} is disconnected: no way leads from rank {sender} to "
                        f"rank {receiver}, which {graph.schedule.name} needs",
                        "link",
                    )
                routes[sender, receiver] = route
                flows.update(route)
            transports = (self._links[number].transport for number in route)
            cost = LINK_COSTS.get(next(filter(None, transports), ""))
            if route[1:] and not cost:
                self._waiting.setdefault(route[0], [])
            for send, receive in zip(sends, graph.receives[sender, receiver, channel], strict=True):
                self._sends[send].append(_Send(receive, route))
                if cost:
                    nbytes = self._slice_bytes * graph.steps[send].chunks
                    self._work[send] += (cost.post + cost.write * nbytes) * 1e-9
                    self._work[receive] += (cost.take + cost.read * nbytes) * 1e-9
        if any(link.transport for link in self._links):
            for node, step in enumerate(graph.steps):
                places = sum(isinstance(each, Place) for each in step.sources + step.targets)
                self._work[node] += (
                    STEP + LOCAL_BYTE * places * self._slice_bytes * step.chunks
                ) * 1e-9
        return [
            (slowdown(flows[number] or 1) if link.transport in NETWORK_TRANSPORTS else 1)
            / link.bandwidth
            for number, link in enumerate(self._links)
        ]

    def _tie_steps(self) -> list[int]:
        """How many steps and messages each task waits for."""
        graph, nodes, followers = self._graph, self._nodes, self._followers
        for node, site in enumerate(graph.sites):
            for other in graph.local[node]:
                followers[other].append(node)
            if self._slices > 1 and (node + 1 == nodes or graph.sites[node + 1].step == 0):
                followers[node].append(nodes + node - site.step)
        for connection, sends in graph.sends.items():
            longest = max(self._slice_bytes * max(graph.steps[send].chunks for send in sends), 1)
            route = self._topology.routes.between(*connection[:2]) or ()
            pace = max(self._paces[number] for number in route)
            flying = pace and sum(self._links[number].latency for number in route) / pace
            room = max(graph.schedule.capacity, int(_WINDOW_BYTES / longest)) + round(
                flying / longest
            )
            for later, receive in enumerate(graph.receives[connection], room):
                lag, at = divmod(later, len(sends))
                if lag < self._slices:
                    followers[receive].append(lag * nodes + sends[at])
        missing = [0] * (nodes * self._slices)
        for send, sent in enumerate(self._sends):
            for task in (*followers[send], *(each.receive for each in sent)):
                missing[task] += 1
        for task in range(nodes, len(missing)):  # A tie holds in every later slice too.
            missing[task] += missing[task - nodes]
        return missing

    def _run(self) -> None:
        graph, nodes, tasks = self._graph, self._nodes, len(self.starts)
        cores: dict[int, int] = {}  # The task that each rank's core has last taken.
        # A time, and then a task; a hop, a message and the time of its tail; or a link to dispatch.
        self._events = [(0.0, 0, task, 0.0) for task in range(nodes) if not self._missing[task]]
        heapify(self._events)
        while self._events:
            now, hop, task, tail = heappop(self._events)
            if hop == _DISPATCH:
                self._dispatch(task, now)
                continue
            if hop:
                self._cross(task, hop, now, tail)
                continue
            slice, node = divmod(task, nodes)
            rank, first = graph.sites[node].rank, task - node
            if work := self._work[node]:
                if rank in cores and self.ends[cores[rank]] > now:
                    self.starts[task], self._causes[task] = self.ends[cores[rank]], cores[rank]
                now, cores[rank] = self.starts[task] + work, task
            self.ends[task] = now
            for receive, route in self._sends[node]:
                nbytes, receiver = (
                    self._slice_bytes * graph.steps[node].chunks,
                    graph.sites[receive].rank,
                )
                self.messages.append(
                    Message(rank, receiver, node, receive, slice, nbytes, route, now)
                )
                self._post(len(self.messages) - 1, route[0], now)
            for follower in self._followers[node]:
                if first + follower < tasks:
                    self._release(first + follower, now, task)
        assert not any(self._missing), "the verifier has proved that every step gets to run"

    def _post(self, number: int, link: int, now: float) -> None:
        if link not in self._waiting:
            return self._cross(number, 0, now, now)
        if not self._waiting[link]:
            heappush(self._events, (max(now, self._free[link]), _DISPATCH, link, 0.0))
        self._waiting[link].append(number)

    def _dispatch(self, link: int, now: float) -> None:
        """A connection's messages have one route, and so keep their order."""
        waiting, promised = self._waiting[link], self._promised
        # Sums of the same times in another order differ in their last bits.
        soon, clear = now * (1 + 1e-9), []
        for number in waiting:
            clear.append(max(soon, *(promised[k] for k in self.messages[number].route)))
            if clear[-1] == soon:
                break
        message = self.messages[number := waiting.pop(clear.index(min(clear)))]
        for later in message.route[1:]:
            promised[later] = max(promised[later], now) + message.nbytes * self._paces[later]
        self._cross(number, 0, now, now)
        if waiting:
            heappush(self._events, (max(now, self._free[link]), _DISPATCH, link, 0.0))

    def _cross(self, number: int, hop: int, head: float, tail: float) -> None:
        """The message's first byte reaches a link at `head`, and its last at `tail`."""
        message = self.messages[number]
        link = message.route[hop]
        start = max(head, self._free[link])
        self._free[link] = start + message.nbytes * self._paces[link]
        latency = self._links[link].latency
        tail = max(tail, self._free[link]) + latency
        if not hop:
            message.start = start
        if hop + 1 < len(message.route):
            heappush(self._events, (start + latency, hop + 1, number, tail))
        else:
            message.arrival = tail
            self._release(message.slice * self._nodes + message.receive, tail, message)

    def _release(self, task: int, now: float, cause: int | Message) -> None:
        if now >= self.starts[task]:
            self.starts[task], self._causes[task] = now, cause
        self._missing[task] -= 1
        if not self._missing[task]:
            heappush(self._events, (self.starts[task], 0, task, 0.0))

    def critical_path(self) -> CriticalPath:
        messages = []
        cause: int | Message | None = self.ends.index(max(self.ends)) if self.ends else None
        while cause is not None:
            if isinstance(cause, Message):
                messages.append(cause)
                cause = cause.slice * self._nodes + cause.send
            else:
                cause = self._causes[cause]
        hops = [number for message in messages for number in message.route]
        latency = sum(self._links[number].latency for number in hops)
        transfer = sum(m.nbytes * max(self._paces[k] for k in m.route) for m in messages)
        travel = sum(message.arrival - message.posted for message in messages)
        rest = max(travel - latency - transfer, 0.0), max(max(self.ends, default=0) - travel, 0.0)
        return CriticalPath(messages[::-1], len(hops), latency, transfer, *rest)

    def link_uses(self) -> list[LinkUse]:
        carried, counts = [0.0] * len(self._links), [0] * len(self._links)
        for message in self.messages:
            for number in message.route:
                carried[number] += message.nbytes
                counts[number] += 1
        whole = max(self.ends, default=0) or 1
        return [
            LinkUse(link, nbytes, count, nbytes * pace / whole)
            for link, nbytes, count, pace in zip(
                self._links, carried, counts, self._paces, strict=True
            )
        ]
