"""Zero-copy transfers on a device, which works on pinned pages and not on addresses."""

import mmap
import re
import resource
from pathlib import Path

import pytest

import plait
from plait.bootstrap.transports import providers
from tests.multiprocess import bulk_cases as cases
from tests.multiprocess.calls.test_random_collectives import every_algorithm
from tests.multiprocess.restrictions import drop_capabilities
from tests.support.patching import patch
from tests.verbs import devices


def pinned():
    return int(re.search(r"VmPin:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def in_case(_, case):
    return case(cases.start(), pinned)


@pytest.mark.parametrize("case", cases.FOR_TWO_RANKS)
def test_two_ranks(case):
    devices.run(2, in_case, case, init=False)


def shrinking(comm, registered):
    cases.losing_a_rank(comm, registered)
    rest = comm.shrink()
    cases.check(rest, cases.connect(rest, registered, cases.broadcast), 3, cases.broadcast)


def test_a_killed_rank_is_named_and_the_rest_go_on():
    devices.run(3, in_case, shrinking, init=False, may_die=[2])


def untouched(comm, registered):
    for move in (cases.send, cases.broadcast):
        x = cases.connect(comm, registered, move)
        x[:] = 5 * (comm.rank == 0)
        cases.call(cases.libc.mprotect, x.ctypes.data, x.nbytes, 0)
        move(comm, x)
        cases.call(cases.libc.mprotect, x.ctypes.data, x.nbytes, mmap.PROT_READ)
        assert (x == 5).all()


def test_a_payload_moves_though_neither_process_may_touch_its_array():
    devices.run(2, in_case, untouched, init=False)


def composing(comm, registered):
    before = registered()
    for call, *_ in cases.composed_calls(comm):
        for _ in range(3):
            call()
    assert registered() - before > comm.size * cases.LENGTH


def test_compositions_and_an_all_to_all_with_counts():
    devices.run(3, in_case, composing, init=False)


def conforming(_):
    patch(providers, "_MIN_ZERO_COPY_BYTES", 64)
    every_algorithm(cases.start(), "bulk", 1)


def test_every_algorithm_is_right():
    devices.run(2, conforming, init=False)


def limited(rank, who):
    drop_capabilities()  # Before any thread starts. Root may pin without limit.
    comm = cases.start()
    x = cases.connect(comm, pinned)
    for value in range(1, 9):  # The pool of packets grows no more after this.
        cases.check(comm, x[::2], value)
    length, before = 16 * cases.LENGTH, pinned()
    if rank == who:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (before + length // 2,) * 2)
    cases.check(comm, cases.view(cases.map_pages(length=length), length), 9)
    assert rank != who or pinned() <= before + length // 2


@pytest.mark.parametrize("who", [0, 1], ids=["sender", "receiver"])
def test_a_rank_that_reaches_its_limit_of_locked_memory_goes_on_with_packets(who):
    devices.run(2, limited, who, init=False)


def why_copied(comm):
    cases.check(comm, cases.view(cases.map_pages()), 1)
    return comm.internal.endpoints[comm.rank].why_copied


def test_no_array_is_registered_if_libfabrics_cache_would_open_it_to_remote_access():
    env = devices.VERBS | {"FI_MR_CACHE_MAX_COUNT": "100"}
    assert devices.run(2, why_copied, env=env) == ["libfabric's own registration cache is on"] * 2


def forking_if_registered(_):
    comm = plait.init()
    why = why_copied(comm)
    return why or cases.forking(comm, pinned)


def test_a_child_keeps_its_arrays_even_if_libibverbs_is_told_to_protect_forks():
    env = devices.VERBS | {"RDMAV_FORK_SAFE": "1"}
    for why in devices.run(2, forking_if_registered, init=False, env=env):
        assert why is None or "forked children" in why
