"""One rank's planning for a job that is only described, in a process that has planned nothing."""

import json
import os
import resource
import time
import traceback

import numpy  # noqa: F401 - A job has imported it by the time that it plans.

from plait.planner.spec import CallSpec
from plait.runtime.planning import Planning
from plait.settings import Settings
from plait.topology import Topology

GROUPS = 100


def measure(sizes: list[int], rank: int, call: list, reproducible: bool) -> dict[str, float]:
    key = CallSpec(*call).plan_key(0, reproducible)
    hosts = [host for host, size in enumerate(sizes) for _ in range(size)]

    def seconds() -> float:
        planning = Planning("group", rank, Topology(tuple(hosts)), Settings())
        start = time.process_time()
        if not planning.plans(key):
            raise AssertionError(f"no plan for {call}")
        return time.process_time() - start

    before, first = peak_mib(), seconds()
    memory = peak_mib() - before
    return {"first": first, "MiB": memory, "again": sum(seconds() for _ in range(GROUPS)) / GROUPS}


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


class Rank:
    def __init__(self, rank: int, size: int) -> None:
        pass

    def cost(self, *arguments: object) -> dict[str, float]:
        """In a child, so that no measurement finds the caches of another."""
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(writing, json.dumps(measure(*arguments)).encode())
            except Exception:
                traceback.print_exc()
            os._exit(0)
        os.close(writing)
        with os.fdopen(reading) as answer:
            text = answer.read()
        os.waitpid(child, 0)
        return json.loads(text)

    def close(self) -> None:
        pass
