"""Jobs of torchft's replicas, whose servers listen on every interface whatever they are told.

So each job has a network of its own, with nothing but loopback. Any port is free there.
"""

import os
import signal
import warnings
from datetime import timedelta
from itertools import count

import torch.distributed as dist
from torchft import process_group

from tests.stacks.training import LOCAL_AND_QUIET
from tests.support import job

HOST, STORE_PORT = "127.0.0.1", 29400
TIMEOUT = timedelta(seconds=30)

_configurations = count()
_servers = []  # They last as long as the process.


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def isolated_host(cluster):
    return cluster.host("localhost", interfaces=0)


def run(cluster, size, function, *arguments, env=None, may_die=(), deadline=120):
    """Each rank's `function(rank, *arguments)`. Rank 0 serves a store, and so must not die."""
    return job.run(
        size,
        _replica,
        job.muster(size - len(may_die)),
        function,
        arguments,
        init=False,
        env=lambda rank: LOCAL_AND_QUIET | (env(rank) if callable(env) else env or {}),
        may_die=may_die,
        deadline=deadline,
        places=[isolated_host(cluster)] * size,
        preload=("plait.torchft",),
    )


def _replica(rank, all_done, function, arguments):
    warnings.simplefilter("default", UserWarning)  # PyTorch has many of its own.
    if rank == 0:
        keep(dist.TCPStore(HOST, STORE_PORT, is_master=True, wait_for_workers=False))
    result = function(rank, *arguments)
    all_done.wait()
    return result


def keep(server):
    _servers.append(server)
    return server


def configure(group, rank, size, name=None):
    """Ranks that have not all been in the same configurations so far must give a `name`."""
    address = f"{HOST}:{STORE_PORT}/{name or next(_configurations)}"
    if hasattr(group, "configure"):
        group.configure(address, str(rank), rank, size)
    else:  # After torchft 0.2.0.
        process_group.reconfigure_with_store(group, address, rank, size)
    return group
