"""One rank's planning for a job that is only described, in a process that has planned nothing."""

import time

from plait.runtime.planning import Planning
from plait.settings import Settings
from plait.topology import Topology


class Rank:
    def __init__(self, rank: int, size: int) -> None:
        pass

    def seconds(self, collective: str, rank: int, hosts: list[int]) -> float:
        start = time.perf_counter()
        planning = Planning("world", rank, Topology(tuple(hosts)), Settings())
        if not planning.plans(collective, 0, False, False, None):
            raise AssertionError(f"no plan for {collective}")
        return time.perf_counter() - start

    def close(self) -> None:
        pass
