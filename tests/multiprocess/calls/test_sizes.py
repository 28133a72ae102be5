"""Lengths that are awkward, empty or huge, and calls back to back."""

import ctypes
import errno
import os
import platform
import struct
import time

import numpy as np
import pytest

import plait
from plait.runtime import config
from tests.support import job
from tests.support.patching import patch

ALL_REDUCES = plait.algorithms.names("all_reduce")


def misaligned_floats(comm):
    count = 10_556_587
    x = np.empty(4 * count + 1, np.uint8)[1:].view(np.float32)
    pattern = np.resize(np.arange(1021, dtype=np.float32), count)
    np.add(pattern, comm.rank, out=x)
    assert np.array_equal(comm.all_reduce(x), 8 * pattern + 28)


@pytest.mark.slow
def test_ten_million_misaligned_floats_on_eight_ranks():
    job.run(8, misaligned_floats)


def few_elements(comm):
    for algorithm in ALL_REDUCES:
        for count in range(7):
            x = np.arange(count, dtype=np.int16) + comm.rank
            assert (
                comm.all_reduce(x, algorithm=algorithm).tolist() == list(range(10, 45, 5))[:count]
            )
    nothing = np.empty((0, 4))
    for call in (comm.all_gather, comm.reduce_scatter, comm.all_to_all, comm.broadcast):
        assert call(nothing).shape == (0, 4)


@pytest.mark.parametrize("protocol", ["ll", "simple"])
def test_fewer_elements_than_ranks(protocol):
    job.run(5, few_elements, env={"PLAIT_PROTOCOL": protocol})


def back_to_back(rank):
    patch(config, "FIRST_CALL", 2**32 - 1000)
    comm = plait.init()
    for turn in range(3000):
        # Small integers are what flags look like, so stale payloads would pass for them.
        x = np.full([1, 7, 8, 100, 513, 3000][turn % 6], turn + rank, np.uint64)
        assert (comm.all_reduce(x) == 2 * turn + 1).all()
        root = turn // 100 % 2
        assert (comm.broadcast(x[: turn % 50] + rank, root) == 2 * turn + 1 + root).all()


@pytest.mark.parametrize("protocol", ["", "ll", "simple"])
def test_calls_back_to_back_past_32_bits(protocol):
    job.run(2, back_to_back, init=False, env={"PLAIT_PROTOCOL": protocol})


def test_calls_back_to_back_past_32_bits_over_tcp():
    job.run(2, back_to_back, init=False, env=job.TCP)


def past_four_gibibytes(comm):
    x = np.empty((4 << 30) + 4099, np.uint8)
    marks = [0, (2 << 30) - 1, 2 << 30, (4 << 30) + 1, x.size - 1]
    x.fill(1 + comm.rank)
    x[marks] = np.arange(1, 6) * 10
    comm.all_reduce(x)
    assert x[marks].tolist() == [20, 40, 60, 80, 100]
    x[marks] = 3
    assert x.min() == x.max() == 3


@pytest.mark.slow
@pytest.mark.long
def test_lengths_beyond_32_bits():
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 14 << 30:
        pytest.skip("needs 14 GiB of memory")
    job.run(2, past_four_gibibytes, deadline=240)


def deny_process_vm_readv():
    """What a container's seccomp profile does."""
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    load_number, if_equal, answer = 0x20, 0x15, 0x06
    rules = [
        (load_number, 0, 0, 0),
        (if_equal, 0, 1, number),
        (answer, 0, 0, 0x50000 | errno.EPERM),
        (answer, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = ctypes.create_string_buffer(struct.pack("HP", len(rules), ctypes.addressof(code)))
    prctl = ctypes.CDLL(None).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 4]
    no_new_privileges, set_seccomp, by_filter = 38, 22, 2
    assert prctl(no_new_privileges, 1, 0, 0, 0) == prctl(set_seccomp, by_filter, program, 0, 0) == 0


def without_pulling(rank):
    job.pull_regardless()
    if rank == 1:
        deny_process_vm_readv()
    comm = plait.init()
    x = np.arange(1 << 19)
    assert np.array_equal(comm.all_gather(x + rank * x.size), np.arange(1 << 20))


def test_staging_serves_where_process_vm_readv_is_denied():
    job.run(2, without_pulling, init=False)


def on_two_cores(rank):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    comm, x = plait.init(), np.zeros(8)
    comm.all_reduce(x)
    before = time.process_time()
    for _ in range(200):
        comm.all_reduce(x)
    return (time.process_time() - before) / 200


def test_five_ranks_on_two_cores_do_not_spin():
    """A rank that spun would use up its time slice, a millisecond or more, in most calls."""
    assert np.mean(job.run(5, on_two_cores, init=False)) < 300e-6


def named_segments(comm):
    comm.all_reduce(comm.empty(1 << 20, np.int32))
    with open("/proc/self/maps") as maps:
        return [line for line in maps if "/dev/shm" in line or "SYSV" in line]


def test_shared_memory_has_no_name_to_leak_and_no_file_system_to_fill():
    assert job.run(2, named_segments) == [[], []]


def long_copies(comm):
    """16 MiB is streamed on any machine, in whole cache lines between a ragged head and tail."""
    count, me = (8 << 20) + 333, comm.rank
    inputs = np.stack([np.random.default_rng(r).integers(1, 256, 2 * count, "u1") for r in (0, 1)])
    for start in (1, 64):
        for call, expected in [
            (lambda out: comm.broadcast(inputs[me], 1, out=out), inputs[1]),
            (lambda out: comm.all_gather(inputs[me, :count], out=out), inputs[:, :count]),
            (lambda out: comm.all_to_all(inputs[me], out=out), np.hsplit(inputs, 2)[me]),
            (lambda out: comm.sendrecv(inputs[me], 1 - me, out, 1 - me), inputs[1 - me]),
        ]:
            room = np.zeros(2 * count + 128, np.uint8)
            assert np.array_equal(call(room[start : start + 2 * count]), expected.ravel())
            assert np.count_nonzero(room) == 2 * count


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_long_copies(transport):
    job.run(2, long_copies, env=job.TRANSPORTS[transport])
