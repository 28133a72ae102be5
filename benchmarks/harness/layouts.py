"""Jobs whose ranks are on hosts and in containers, made of namespaces."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from harness.jobs import BENCHMARKS, JobError, Launcher, direct

sys.path.insert(0, str(BENCHMARKS.parent))
from testbed.hosts import Cluster, Place, Unavailable, meeting_point

__all__ = ["Cluster", "Place", "new_cluster", "placed"]


@contextmanager
def new_cluster() -> Iterator[Cluster]:
    try:
        with Cluster() as cluster:
            yield cluster
    except Unavailable as reason:
        raise JobError(str(reason)) from None


def placed(places: Sequence[Place], settings: Mapping[str, str] | None = None) -> list[Launcher]:
    """A launcher for a rank in each place."""
    address = meeting_point(places)
    common = {
        "MASTER_ADDR": address,
        "GLOO_SOCKET_IFNAME": "lo" if address == "127.0.0.1" else "eth0",
        **(settings or {}),
    }
    launchers = []
    for rank, (place, plain) in enumerate(zip(places, direct(len(places), common), strict=True)):
        local = {"LOCAL_RANK": places[:rank].count(place), "LOCAL_WORLD_SIZE": places.count(place)}
        variables = plain.environment | {name: str(value) for name, value in local.items()}
        launchers.append(Launcher(place.prefix() + plain.command, variables))
    return launchers
