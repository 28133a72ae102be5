"""A result that fits float16 or float8 is right, even where a host's part of it would not fit."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

from plait import algorithms
from plait.language.composition import Composer
from tests.support import job

# Elements. Over loopback a hierarchy would be the fastest way for the first two.
SHORT, MEDIUM, LONG = 1 << 11, 1 << 14, 1 << 17
TYPES = (np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz)


def four_to_a_host(rank):
    return {"PLAIT_HOST_ID": str(rank // 4)}


def results(comm, value, dtype, op, count):
    x = np.full(count, value, dtype)
    yield comm.all_reduce(x.copy(), op)
    yield comm.reduce_scatter(x, op)
    if (at_root := comm.reduce(x, 5, op)) is not None:
        yield at_root


def cancelling(comm):
    sign = 1 if comm.rank < 4 else -1
    for dtype, count in product(TYPES, (8, SHORT, LONG)):
        large = 20000 if dtype is np.float16 else ml_dtypes.finfo(dtype).max
        for op, value, expected in [
            ("sum", sign * large, 0),
            ("avg", large, large),
            ("prod", 32.0**sign, 1),
        ]:
            for result in results(comm, value, dtype, op, count):
                assert (result == dtype(expected)).all(), (dtype, op, count)

    x = np.full(SHORT, sign * 16384, np.float16)  # Every precision holds it exactly.
    for precision in ("fp8", "int8", "bf16"):
        assert not comm.all_reduce(x.copy(), precision=precision).any(), precision
        assert not comm.reduce_scatter(x, precision=precision).any(), precision
    assert np.isposinf(comm.all_reduce(abs(x))).all()  # Loss scaling looks for a true overflow.


def test_two_hosts_whose_sums_cancel():
    job.run(8, cancelling, env=four_to_a_host, deadline=180)


def under_a_setting(comm):
    x = np.full(MEDIUM, 16384 if comm.rank < 4 else -16384, np.float16)
    assert not comm.all_reduce(x).any()


@pytest.mark.parametrize("setting", [{"PLAIT_PRECISION": "fp8"}, {"PLAIT_REPRODUCIBLE": "1"}])
def test_settings_bring_in_no_partial_sums(setting):
    job.run(8, under_a_setting, env=lambda rank: four_to_a_host(rank) | setting, deadline=120)


def forced_compositions(comm, hosts):
    signs = [(1, -1, 0)[min(host, 2)] for host in hosts]
    own = 40000 * signs[comm.rank] or 1
    calls = {
        "all_reduce": comm.all_reduce,
        "reduce_scatter": comm.reduce_scatter,
        "reduce": lambda x, op, **named: comm.reduce(x, 1, op, **named),
    }
    for (collective, call), count in product(calls.items(), (1, 30_011)):
        for name in algorithms.names(collective):
            if isinstance(algorithms.get(collective, name), Composer):
                result = call(np.full(comm.size * count, own, np.float16), "sum", algorithm=name)
                assert result is None or (result == signs.count(0)).all(), (collective, name)


@pytest.mark.parametrize("hosts", [(0, 0, 1, 1, 2, 2), (0, 1, 2, 0, 1, 3, 4)], ids=str)
def test_a_forced_composition_is_widened_within_its_phases_too(hosts):
    def placed(rank):
        return {"PLAIT_HOST_ID": str(hosts[rank])}

    job.run(len(hosts), forced_compositions, hosts, env=placed, deadline=180)
