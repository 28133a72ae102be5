"""What every rank of a job has found out about its machine and its peers: `plait topo`."""

import math
from collections import defaultdict
from typing import Any

from plait.runtime import objects
from plait.runtime.monitor.survey_text import as_text
from plait.runtime.state import BaseCommunicator
from plait.topology import discovery, gpus, rdma

__all__ = ["as_text", "survey"]


def survey(comm: BaseCommunicator) -> dict[str, Any]:
    """Every rank calls this together, and gets the same report, which JSON can hold."""
    topology = comm.internal.topology
    peers: dict[tuple[str, tuple[tuple[str, str], ...]], list[int]] = defaultdict(list)
    for peer, endpoint in enumerate(comm.internal.endpoints):
        if peer != comm.rank:
            peers[endpoint.transport, tuple(endpoint.passed_over.items())].append(peer)
    routes = [
        {"peers": ranks, "transport": transport, "passed_over": dict(reasons)}
        for (transport, reasons), ranks in peers.items()
    ]
    own = {"rank": comm.rank, "host": topology.hosts[comm.rank], **discovery.describe()}
    if found := gpus.describe():
        own["gpus"] = found
    if devices := rdma.find_devices():
        own["rdma_devices"] = [device._asdict() for device in devices]
        own["rdma_device"] = comm.internal.endpoints[comm.rank].device
        own["rdma_why_copied"] = comm.internal.endpoints[comm.rank].why_copied
    in_use = [host for host, _ in comm.internal.endpoints[comm.rank].ports]
    ranks = objects.exchange(comm, "survey", own | {"in_use": in_use, "routes": routes})

    network = topology.network._asdict() | {"loopback": topology.network.speed == math.inf}
    if network["loopback"]:
        network["speed"] = None
    return {
        "summary": str(topology),
        "crowding": topology.crowding,
        "network": network if len(topology.members) > 1 else None,
        "ranks": ranks,
    }
