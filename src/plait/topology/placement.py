"""The facts about a job's placement that all of its ranks share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from plait._util.text import counted
from plait.topology.links import Link, Routes, check_links
from plait.topology.transports import TRANSPORTS


class Network(NamedTuple):
    """What joins the hosts.

    `kind` is the transport, "tcp" or "fabric". Every host has `interfaces` of them, each with at
    least `speed` bits a second: None if that is unknown, and infinity for loopback. A network is
    `virtual` if all hosts are one machine, so that no packet meets a wire. It is `encrypted`
    under PLAIT_ENCRYPT, which rules out zero-copy sends.
    """

    kind: str = "tcp"
    speed: float | None = None
    interfaces: int = 1
    virtual: bool = False
    encrypted: bool = False
    zero_copy: bool = False  # The fabric can send from arrays. TCP always can.


@dataclass(frozen=True)
class Topology:
    """Which ranks share memory, what joins the others, and what they have to run on.

    `hosts[r]` numbers the host of rank r: ranks of one host share memory, others use the network.
    `crowding` is the most ranks for each usable core on any machine, and at least 1.
    `nodes[r]`, if given, is rank r's NUMA node within its host. `cache_bytes` is the least cache
    that any rank's core has to itself. `max_message`, if given, is the longest payload that the
    network's packets can hold. `cores_per_rank` is the fewest that any rank can count on.

    A machine that is described link by link also has a `name` and `links`. Their vertices are the
    ranks and then the `switches`, given by name. `labels` names the ranks, if their source does.
    A mesh or torus has `sides`, its ranks along each axis. `assumptions` filled the gaps.
    `nics` are the vertices at which a cluster joins it to a network, each with its bandwidth.
    """

    hosts: tuple[int, ...]
    crowding: float = 1.0
    network: Network = Network()  # noqa: RUF009
    nodes: tuple[int, ...] = ()
    cache_bytes: int = 512 << 10
    name: str = ""
    links: tuple[Link, ...] | None = field(default=None, repr=False)
    switches: tuple[str, ...] = field(default=(), repr=False)
    labels: tuple[str, ...] = field(default=(), repr=False)
    sides: tuple[int, ...] = ()
    assumptions: tuple[str, ...] = field(default=(), repr=False)
    nics: tuple[tuple[int, float], ...] = field(default=(), repr=False)
    max_message: int | None = field(default=None, repr=False)
    # Plans depend on it only through their constraints.
    cores_per_rank: int = field(default=1, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.links:
            check_links(self.links, self.vertices)

    @property
    def vertices(self) -> int:
        return self.ranks + len(self.switches)

    @property
    def ranks(self) -> int:
        return len(self.hosts)

    @cached_property
    def members(self) -> tuple[tuple[int, ...], ...]:
        """The ranks of each host. Those of one NUMA node are next to each other."""
        found: dict[int, list[int]] = {}
        for rank, host in enumerate(self.hosts):
            found.setdefault(host, []).append(rank)
        node_of = self.nodes.__getitem__ if self.nodes else None
        return tuple(tuple(sorted(ranks, key=node_of)) for ranks in found.values())

    @cached_property
    def most_per_host(self) -> int:
        return max(map(len, self.members))

    def among(self, ranks: Sequence[int]) -> "Topology":
        """Of a running job: the placement of some of its ranks, numbered in this order."""
        numbers: dict[int, int] = {}
        hosts = tuple(numbers.setdefault(self.hosts[rank], len(numbers)) for rank in ranks)
        nodes = tuple(self.nodes[rank] for rank in ranks) if self.nodes else ()
        spans_hosts = len(numbers) > 1
        return Topology(
            hosts,
            self.crowding,
            self.network if spans_hosts else Network(),
            nodes if len(set(nodes)) > 1 else (),
            self.cache_bytes,
            max_message=self.max_message if spans_hosts else None,
            cores_per_rank=self.cores_per_rank,
        )

    def shares_memory(self, a: int, b: int) -> bool:
        return self.hosts[a] == self.hosts[b]

    @cached_property
    def routes(self) -> Routes:
        return Routes(self.ranks, self.vertices, self.links or ())

    def has_link(self, sender: int, receiver: int) -> bool:
        """Whether one rank can send to another with no third one's help, and so not to itself."""
        if sender == receiver or not (0 <= sender < self.ranks and 0 <= receiver < self.ranks):
            return False
        return self.links is None or self.routes.is_direct(sender, receiver)

    def vertex_name(self, vertex: int) -> str:
        if vertex >= self.ranks:
            return self.switches[vertex - self.ranks]
        return self.labels[vertex] if self.labels else str(vertex)

    def __str__(self) -> str:
        ranks = counted(self.ranks, "rank")
        if self.name:
            return f"{self.name} ({ranks})"
        hosts = len(self.members)
        if hosts == 1:
            where = "over shared memory"
        elif hosts == self.ranks:
            where = f"over {TRANSPORTS[self.network.kind].title}"
        else:
            where = f"on {hosts} hosts"
        crowded = f", {self.crowding:.3g} to a core" if self.crowding > 1 else ""
        return f"{ranks} {where}{crowded}"


def check_topology(topology: object) -> None:
    if not isinstance(topology, Topology):
        raise TypeError(f"expected a topology, such as plait.topology.ring(8), not {topology!r}")
