"""What long sums of narrow floats put on the sockets, and where they are rounded."""

import os
import socket
import struct
from functools import reduce

import ml_dtypes
import numpy as np
import pytest

from tests.support import job

LENGTH = 4 << 20  # Bytes.
BYTES_SENT_AT = 200  # In Linux's struct tcp_info. The bytes that were sent again come next.
ROOT = 1

# The type of a host's partial sum.
PARTIAL = {
    ml_dtypes.bfloat16: ml_dtypes.bfloat16,
    np.float16: np.float32,
    ml_dtypes.float8_e4m3fn: ml_dtypes.bfloat16,
}


def bytes_sent():
    """Over all of this process's TCP sockets."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as each:
                info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
        except OSError:  # It is no TCP socket.
            continue
        sent, again = struct.unpack_from("QQ", info, BYTES_SENT_AT)
        total += sent - again
    return total


def input_of(rank, dtype):
    count = LENGTH // np.dtype(dtype).itemsize
    return np.resize(np.random.default_rng(rank).normal(size=4099).astype(dtype), count)


def added(arrays):
    return reduce(np.add, [each.astype(np.float32) for each in arrays])


def measure(comm, dtype, per_host):
    inputs = [input_of(rank, dtype)[:4099] for rank in range(comm.size)]
    starts = range(0, comm.size, per_host)
    partial = [added(inputs[first : first + per_host]).astype(PARTIAL[dtype]) for first in starts]
    x = input_of(comm.rank, dtype)
    expected = np.resize(added(partial).astype(dtype), len(x))
    calls = {
        "all_reduce": (lambda: comm.all_reduce(x.copy()), expected),
        "reduce_scatter": (
            lambda: comm.reduce_scatter(x),
            np.split(expected, comm.size)[comm.rank],
        ),
        "reduce": (lambda: comm.reduce(x.copy(), ROOT), expected),
    }
    sent = {}
    for name, (call, wanted) in calls.items():
        comm.barrier()
        before = bytes_sent()
        result = call()
        comm.barrier()
        sent[name] = bytes_sent() - before
        if name != "reduce" or comm.rank == ROOT:
            # The order within a step seldom counts. Rounding elsewhere changes several in 100.
            differ = np.count_nonzero(result.astype(np.float32) != wanted.astype(np.float32))
            assert differ <= len(wanted) // 1000, (name, differ)
    return sent


def busiest_host(dtype, hosts, per_host):
    """For each collective, the most that a host sends, over the least that any algorithm could."""
    sent = job.run(
        hosts * per_host,
        measure,
        dtype,
        per_host,
        env=lambda rank: {"PLAIT_HOST_ID": str(rank // per_host)},
        deadline=180,
    )
    others = LENGTH * (hosts - 1) / hosts
    least = {"all_reduce": 2 * others, "reduce_scatter": others, "reduce": LENGTH}
    by_host = [sent[first : first + per_host] for first in range(0, len(sent), per_host)]
    return {
        name: max(sum(rank[name] for rank in host) for host in by_host) / bound
        for name, bound in least.items()
    }


@pytest.mark.parametrize(("hosts", "per_host"), [(2, 2), (2, 4), (4, 2)])
def test_bfloat16_sends_the_least_bytes(hosts, per_host):
    for name, ratio in busiest_host(ml_dtypes.bfloat16, hosts, per_host).items():
        assert 1 <= ratio <= 1.05, name


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.float8_e4m3fn])
def test_only_partial_sums_of_float16_and_float8_are_twice_as_long(dtype):
    ratios = busiest_host(dtype, 2, 4)
    assert ratios == pytest.approx({"all_reduce": 1.5, "reduce_scatter": 2, "reduce": 2}, rel=0.05)
