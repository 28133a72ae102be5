"""Synthesised schedules on the engine."""

import numpy as np
import pytest

import plait
from tests.multiprocess.calls.test_files import like_numpy
from tests.support import job

SHAPE = "ring:4,slow=0-1:1MB/s"


def every_collective(comm):
    shape = plait.load_topology("mesh:2x2,slow=0-1:5GB/s")
    for collective in ("all_gather", "reduce_scatter", "all_reduce", "broadcast", "all_to_all"):
        chunks = 12 if collective == "all_reduce" else 3
        like_numpy(comm, plait.synthesize(collective, shape, chunks=chunks), (0, 5, 70_001))
    like_numpy(comm, plait.synthesize("all_gather", shape, steps=2, rounds=2), (5, 70_001))


def test_they_give_numpys_result():
    pytest.importorskip("ortools")
    job.run(4, every_collective, env=job.two_hosts)


def gather(comm, schedule):
    assert (comm.all_gather(np.ones(1 << 18, np.float32), algorithm=schedule) == 1).all()


def test_a_slow_link_is_avoided_on_the_wire(cluster):
    places = [cluster.host() for _ in range(4)]
    for rank, place in enumerate(places):
        cluster.wire(place, places[(rank + 1) % 4], 1e9)
    job.run(4, gather, plait.synthesize("all_gather", plait.load_topology(SHAPE)), places=places)
    slow, fast = (places[1].sent(f"to{places[peer].number}") for peer in (0, 2))
    assert slow < 1 << 17 and fast > 1 << 20
