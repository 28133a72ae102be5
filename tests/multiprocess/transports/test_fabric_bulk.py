"""The fabric's zero-copy transfers, on the `tcp` provider inside the strict library.

That pins no pages, so here a stale registration shows only in the counts. tests/verbs has the same
cases on a device, where it gives wrong data.
"""

import ctypes
import socket

import numpy as np
import pytest

import plait
from plait.bootstrap.transports import providers
from tests.multiprocess import bulk_cases as cases
from tests.multiprocess import libfabric
from tests.multiprocess.calls import test_p2p
from tests.multiprocess.calls.test_random_collectives import every_algorithm
from tests.multiprocess.transports.test_fabric import listening
from tests.multiprocess.transports.test_zero_copy import is_zero_copy
from tests.support import job
from tests.support.patching import patch


def load(strict, max_registered=1 << 30):
    patch(providers, "_ZERO_COPY_PROVIDERS", ("tcp", "tcp;ofi_rxm"))
    patch(providers, "_max_registered_bytes", lambda: max_registered)  # Whatever `ulimit -l` is.
    return libfabric.load_strict(strict)


def why_copied(_, strict):
    load(strict)
    comm = plait.init()
    return comm.internal.endpoints[comm.rank].why_copied


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    path = libfabric.build_strict(tmp_path_factory.mktemp("strict"))
    why = job.run(2, why_copied, path, init=False, env=job.FABRIC)[0]
    return pytest.skip(why) if why and "Linux" in why else path


def run(size, function, strict, *arguments, **options):
    return job.run(size, function, strict, *arguments, init=False, env=job.FABRIC, **options)


def in_case(_, strict, case, *bound):
    library = load(strict, *bound)
    return case(cases.start(), library.bulk_registered_bytes)


@pytest.mark.parametrize("case", cases.FOR_TWO_RANKS)
def test_two_ranks(strict, case):
    run(2, in_case, strict, case)


def test_a_killed_rank_is_named(strict):
    run(3, in_case, strict, cases.losing_a_rank, may_die=[2])


def test_what_is_over_the_bound_goes_as_packets(strict):
    for grown in run(2, in_case, strict, cases.over_the_bound, 2 * cases.LENGTH):
        assert grown <= cases.LENGTH


def moved_in_place(library, x):
    return library.bulk_bytes_within(ctypes.c_long(x.ctypes.data), ctypes.c_long(x.nbytes))


def counting(_, strict):
    library = load(strict)
    comm = cases.start()
    for move in (cases.send, cases.broadcast):
        x = cases.connect(comm, library.bulk_registered_bytes, move)
        moved_in_place(library, x)
        before = library.bulk_registrations()
        cases.check(comm, x, 5, move)
        assert moved_in_place(library, x) == x.nbytes
        assert library.bulk_registrations() == before
    for how, replace in cases.REPLACEMENTS.items():
        before = library.bulk_registrations()
        replace(x.ctypes.data)
        cases.check(comm, x, 6, cases.broadcast)
        assert library.bulk_registrations() > before, how
    comm.close()
    assert library.bulk_registered_bytes() == 0


def test_payloads_move_between_the_arrays_which_are_registered_again_only_if_replaced(strict):
    run(2, counting, strict)


def refused(rank, strict, who):
    library = load(strict)
    comm = cases.start()
    cases.connect(comm, library.bulk_registered_bytes)
    if rank == who:
        library.refuse_bulk_regions()
    for value in (1, 2):
        cases.check(comm, x := cases.view(cases.map_pages()), value)
        assert rank != who or moved_in_place(library, x) == 0


@pytest.mark.parametrize("who", [0, 1], ids=["sender", "receiver"])
def test_a_rank_that_is_refused_registration_goes_on_with_packets(strict, who):
    run(2, refused, strict, who)


def conforming(_, strict):
    library = load(strict)
    patch(providers, "_MIN_ZERO_COPY_BYTES", 64)
    comm = cases.start()
    every_algorithm(comm, "bulk", 2)
    test_p2p.around_the_ring(comm)
    test_p2p.tags_in_any_order(comm)
    assert library.bulk_bytes_within(None, ctypes.c_long(1 << 62)) > 1 << 20


def test_every_algorithm_is_right(strict):
    run(3, conforming, strict, deadline=120)


def planned(_, strict, has_bulk):
    if has_bulk:
        load(strict)
    return is_zero_copy(plait.init(), "all_gather")


@pytest.mark.parametrize("has_bulk", [False, True])
def test_only_a_fabric_with_bulk_connections_gets_zero_copy_plans(strict, has_bulk):
    assert run(2, planned, strict, has_bulk) == [has_bulk] * 2


def with_a_stranger(_, strict):
    library = load(strict)
    comm = cases.start()
    for address in listening():
        with socket.create_connection(address) as raw:
            raw.sendall(np.arange(100, dtype=np.uint8))
    cases.check(comm, cases.connect(comm, library.bulk_registered_bytes), 1)


def test_nonsense_at_the_listener_does_not_keep_members_out(strict):
    run(2, with_a_stranger, strict)
