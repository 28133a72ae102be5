"""Jobs past the size at which each rank compiles only its own steps."""

from functools import reduce

import numpy as np
import pytest

from tests.support import job

RANKS = 18


def input_of(rank, count):
    return np.random.default_rng([rank, count]).integers(-99, 99, count).astype(np.float32)


def every_collective(comm):
    rank, root = comm.rank, RANKS - 2
    for block in (3, 20011):
        inputs = np.stack([input_of(each, RANKS * block) for each in range(RANKS)])
        x, total, own = (
            inputs[rank],
            reduce(np.add, inputs),
            slice(rank * block, (rank + 1) * block),
        )
        for dtype in (np.float32, np.float16):  # Both hold these sums exactly.
            assert (comm.all_reduce(x.astype(dtype)) == total).all()
            assert (comm.reduce_scatter(x.astype(dtype)) == total[own]).all()
            at_root = comm.reduce(x.astype(dtype), root)
            assert rank != root or (at_root == total).all()
        assert (comm.all_gather(x[:block]) == inputs[:, :block].ravel()).all()
        assert (comm.all_to_all(x) == inputs[:, own].ravel()).all()
        for name in ("segmented_fold", "relay_pairwise"):
            assert (comm.all_reduce(x.copy(), "avg", algorithm=name) == total / RANKS).all()

    counts = np.random.default_rng(0).choice([0, 1, 7, 40000], (RANKS, RANKS))
    x = np.repeat(np.arange(RANKS) + RANKS * rank, counts[rank])
    out = comm.all_to_all(
        x, send_counts=counts[rank].tolist(), recv_counts=counts[:, rank].tolist()
    )
    assert (out == np.repeat(np.arange(RANKS) * RANKS + rank, counts[:, rank])).all()


@pytest.mark.parametrize("per_host", [RANKS, 5, 1])
def test_every_collective_on_eighteen_ranks(per_host):
    job.run(
        RANKS,
        every_collective,
        env=lambda rank: {"PLAIT_HOST_ID": str(rank // per_host)},
        deadline=240,
    )
