"""`plait.status` on one host of several."""

import os
import socket
from pathlib import Path

import plait
from tests.support import job
from tests.support.shell import wait_until


def waiting_for_rank_0(comm):
    seen = []

    def all_others_wait():
        seen[:] = plait.status()
        return [rank["state"] for rank in seen[0]["ranks"]] == ["busy"] + ["waiting"] * 5

    comm.barrier()
    if comm.rank == 0:
        wait_until(all_others_wait, 20)
    comm.barrier()
    return os.getpid(), comm.rank or seen[0]


def test_it_sees_the_ranks_on_other_hosts(cluster):
    hosts = [cluster.host(f"node{number}") for number in range(3)]
    places = [hosts[rank // 2] for rank in range(6)]
    pids, (world, *_) = zip(*job.run(6, waiting_for_rank_0, places=places), strict=True)
    assert world["awaited"] == [0]
    for number, rank in enumerate(world["ranks"]):
        assert (rank["pid"], rank["host"]) == (pids[number], f"node{number // 2}")
        assert rank["local"] == (number < 2)
        assert rank["state"] == ("waiting" if number else "busy")


def pestered(comm):
    own = {os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()}
    rows = [line.split() for line in Path("/proc/net/unix").read_text("latin-1").splitlines()]
    (name,) = [row[7] for row in rows if f"socket:[{row[6]}]" in own and "-status-" in row[-1]]
    visitors = [socket.socket(socket.AF_UNIX) for _ in range(40)]
    for number, visitor in enumerate(visitors):
        visitor.connect("\0" + name[1:])
        if number % 2:
            visitor.send(bytes([number]) * 1000)
    assert comm.all_reduce(1) == 2
    (world,) = plait.status(os.getpid())
    comm.barrier()
    return world["ranks"][comm.rank]["state"]


def test_visitors_that_say_nothing_or_nonsense_hold_up_nobody():
    assert job.run(2, pestered) == ["busy"] * 2
