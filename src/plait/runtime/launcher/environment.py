"""The variables through which a rank learns its place in the job: torchrun's."""

import os
import socket
from collections.abc import Container, Mapping
from contextlib import suppress

from plait.bootstrap.sockets import QUIET_PORTS

_ADDRESS = "127.0.0.1"
_PORTS_TRIED = 16


def job_environment(base: Mapping[str, str], ranks: int, threads: int) -> dict[str, str]:
    """What all ranks have in common."""
    # Inherited from an enclosing torchrun, these would send the ranks to look for its store.
    environment = {k: v for k, v in base.items() if not k.startswith("TORCHELASTIC_")}
    if not environment.get("OMP_NUM_THREADS"):
        environment["OMP_NUM_THREADS"] = str(threads)
    if not environment.get("PLAIT_TOKEN", "").strip():
        environment["PLAIT_TOKEN"] = os.urandom(32).hex()
    return environment | {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "ROLE_WORLD_SIZE": str(ranks),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": _ADDRESS,
        "MASTER_PORT": str(free_port(_ranks_ports(environment))),
        # Python would otherwise hold back what it writes to a pipe, and lose it when killed.
        "PYTHONUNBUFFERED": "1",
    }


def _ranks_ports(environment: Mapping[str, str]) -> set[int]:
    if not (text := environment.get("PLAIT_PORTS")):
        return set()
    from plait.settings import read_settings  # It loads the compiler, which is slow.

    return set(read_settings({"PLAIT_PORTS": text}).ports)


def rank_environment(rank: int) -> dict[str, str]:
    return dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))


def free_port(excluded: Container[int] = ()) -> int:
    """One that the kernel will not hand to another socket before rank 0 has started and bound it.

    Holding it meanwhile would fail a program that binds it without SO_REUSEADDR.
    """
    ports = [port for port in QUIET_PORTS if port not in excluded]
    with socket.socket() as probe:
        for _ in range(_PORTS_TRIED if ports else 0):
            with suppress(OSError):
                port = ports[int.from_bytes(os.urandom(4)) % len(ports)]
                probe.bind((_ADDRESS, port))
                return port
        probe.bind((_ADDRESS, 0))
        return int(probe.getsockname()[1])
