"""The facts about a job's placement that all of its ranks share."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Topology:
    """Which ranks share memory, and how many of them compete for a core.

    `hosts[r]` numbers the host of rank r: ranks of one host share memory, others use TCP.
    `crowding` is the most ranks for each usable core on any machine, and at least 1.
    """

    hosts: tuple[int, ...]
    crowding: float = 1.0

    @property
    def ranks(self) -> int:
        return len(self.hosts)

    @cached_property
    def most_per_host(self) -> int:
        return max(self.hosts.count(host) for host in set(self.hosts))

    def shares_memory(self, a: int, b: int) -> bool:
        return self.hosts[a] == self.hosts[b]

    def __str__(self) -> str:
        hosts = len(set(self.hosts))
        if hosts == 1:
            where = "over shared memory"
        elif hosts == self.ranks:
            where = "over TCP"
        else:
            where = f"on {hosts} hosts"
        crowded = f", {self.crowding:.3g} to a core" if self.crowding > 1 else ""
        return f"{self.ranks} rank{'s' * (self.ranks != 1)} {where}{crowded}"
