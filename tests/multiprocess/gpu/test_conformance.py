"""Every built-in algorithm's kernels, on real processes and against NumPy."""

import warnings

import pytest

from plait import algorithms
from plait.language.collectives import COLLECTIVES
from tests.multiprocess.cases import check_call
from tests.multiprocess.gpu import ranks

pytestmark = pytest.mark.slow

EVERY = [(collective, name) for collective in COLLECTIVES for name in algorithms.names(collective)]


def check_all(comm, first_seed, repeats):
    # The one thing among these cases that no kernel has. Any other way through the host fails.
    warnings.filterwarnings("ignore", ".*no kernel has the prod of complex64")
    for seed, (collective, name) in enumerate(EVERY * repeats, first_seed):
        check_call(comm, seed, collective, name, kind=ranks.Placed)
    comm.synchronize()
    return len(comm.internal.gpu._kernels._tables)


@pytest.mark.parametrize("protocol", ["ll", "simple"])
@pytest.mark.parametrize("size", [2, *(pytest.param(n, marks=pytest.mark.long) for n in (3, 4))])
def test_every_algorithm(size, protocol, soak):
    seed = 10_000 * size + 5000 * (protocol == "ll")
    plans = ranks.run(size, check_all, seed, soak, env={"PLAIT_PROTOCOL": protocol}, self_test=True)
    assert min(plans) > len(EVERY) * 0.9
