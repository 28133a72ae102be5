"""Under srun, ranks meet on the step's first node, at a port that follows from its number."""

import math
import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from itertools import product

from plait.bootstrap import addresses, root_address
from plait.bootstrap.addresses import LOOPBACK
from plait.bootstrap.deadline import Deadline
from plait.bootstrap.launchers import ancestors
from plait.bootstrap.launchers.environment import SRUN
from plait.bootstrap.root_address import EVERYWHERE, RootAddress

_MAX_NODES = 1 << 18  # More than any cluster has.
_STEP = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID")


def find_root(rank: int, size: int, allowed: Sequence[int], deadline: Deadline) -> RootAddress:
    step = " ".join(os.environ.get(variable, "") for variable in _STEP)
    nodes = expand(os.environ["SLURM_STEP_NODELIST"])
    if os.environ.get("SLURM_DISTRIBUTION") != "arbitrary":  # Any other puts rank 0 first.
        nodes = nodes[:1]
    if SRUN.is_on_one_host(size) and ancestors.shares_launchers_network(SRUN.local_size):
        hosts = [LOOPBACK]
    elif not rank:
        hosts = [EVERYWHERE]
    else:
        hosts = [LOOPBACK] * (os.environ.get("SLURMD_NODENAME") in nodes)
        hosts += (_reachable_as(node, deadline) for node in nodes)
    return root_address.for_job(step, hosts, " or ".join(nodes), allowed)


def expand(nodes: str) -> list[str]:
    """The names in a list such as `gpu[08-10,15],rack[1-2]-n3`."""
    span = r"\d{1,18}(?:-\d{1,18})?"
    part = rf"(?:[^,\[\]]|\[{span}(?:,{span})*\])+"
    wrong = ValueError(f"SLURM_STEP_NODELIST is {nodes!r}, which is no list of nodes")
    if not re.fullmatch(rf"{part}(?:,{part})*", nodes):
        raise wrong
    entries = [re.split(r"\[(.*?)\]", entry) for entry in re.findall(part, nodes)]
    counts = [math.prod(map(_count, pieces[1::2])) for pieces in entries]
    if not all(counts) or sum(counts) > _MAX_NODES:
        raise wrong
    names: list[str] = []
    for pieces in entries:
        choices = [_numbers(text) if place % 2 else [text] for place, text in enumerate(pieces)]
        names += map("".join, product(*choices))
    return names


def _spans(text: str) -> list[tuple[range, int]]:
    """Each with the width of its numbers."""
    ends = [span.partition("-")[::2] for span in text.split(",")]
    return [(range(int(a), int(b or a) + 1), len(a)) for a, b in ends]


def _count(text: str) -> int:
    return sum(len(numbers) for numbers, _ in _spans(text))


def _numbers(text: str) -> list[str]:
    return [str(n).zfill(width) for numbers, width in _spans(text) for n in numbers]


def _reachable_as(node: str, deadline: Deadline) -> str:
    """A node's name need not be a host name. Asking Slurm is slow, so it comes second."""
    with suppress(socket.gaierror):
        addresses.resolve(node)
        return node
    import subprocess

    with suppress(OSError, subprocess.TimeoutExpired):
        command = ["scontrol", "show", "node", node]
        shown = subprocess.run(command, capture_output=True, text=True, timeout=deadline.left())
        if found := re.search(r"\bNodeAddr=(\S+)", shown.stdout):
            return found[1]
    return node
