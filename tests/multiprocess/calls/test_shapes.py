"""The algorithms for rings and meshes, on the engine."""

import numpy as np
import pytest

import plait
from tests.support import job

CALLS = [
    ("all_gather", "ring", "ring:6"),
    ("all_reduce", "ring", "ring:6"),
    ("all_gather", "two_way_ring", "ring:6"),
    ("all_reduce", "two_way_ring", "ring:6"),
    ("all_gather", "mesh_ring", "mesh:3x2"),
    ("all_gather", "mesh_two_way_ring", "mesh:2x3"),
    ("all_reduce", "mesh_hierarchical", "mesh:3x2"),
    ("all_reduce", "mesh_hierarchical", "mesh:2x3"),
    ("all_reduce", "mesh_hierarchical", "mesh:1x6"),
]


def every_shape(comm):
    with pytest.raises(ValueError, match=r"plait\.topology\.mesh\(3, 2\)"):
        comm.all_gather(np.ones(1), algorithm="mesh_ring")
    for collective, name, shape in CALLS:
        schedule = plait.compile(
            plait.algorithms.get(collective, name), plait.topology.parse(shape)
        )
        for count in (1, 1001, 300_007):
            rows = np.random.default_rng(count).integers(-1000, 1000, (comm.size, count))
            expected = rows.sum(axis=0) if collective == "all_reduce" else rows.ravel()
            result = getattr(comm, collective)(rows[comm.rank].copy(), algorithm=schedule)
            assert np.array_equal(result, expected), (collective, name, shape, count)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_results_match_numpy(transport):
    job.run(6, every_shape, env=job.TRANSPORTS[transport])
