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
from plait.planner.spec import PlanKey
from tests.multiprocess import bulk_cases as cases
from tests.multiprocess import libfabric
from tests.multiprocess.calls import test_p2p
from tests.multiprocess.calls.test_random_collectives import every_algorithm
from tests.multiprocess.transports.test_fabric import listening
from tests.support import job
from tests.support.patching import patch
from tests.support.shell import wait_until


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


def counting_composed(_, strict):
    library = load(strict)
    comm = cases.start()
    far = (comm.size - 1) * cases.LENGTH

    def moved(call, *arrays):
        moved_in_place(library, arrays[0])
        call()
        first, end = min(x.ctypes.data for x in arrays), max(x.ctypes.data for x in arrays)
        both = cases.view(first, end - first + arrays[0].nbytes)
        return moved_in_place(library, both)

    # Sent and received. What a rank receives for a sum lands in a packet.
    for each, least in zip(cases.composed_calls(comm), (2 * far, 3 * far, 2 * far), strict=True):
        wait_until(lambda each=each, least=least: comm.all_reduce(moved(*each) >= least, "min"), 20)


def test_so_do_those_of_compositions_and_of_an_all_to_all_with_counts(strict):
    run(3, counting_composed, strict)


def routed(_, strict):
    load(strict)
    comm = cases.start()
    rows = np.full((2, 1 << 20), comm.rank, np.float32)
    for _ in range(20):  # Time enough for bulk connections.
        comm.all_to_all(rows, send_counts=[1, 1], recv_counts=[1, 1])
        out, counts = np.empty_like(rows)[:, None], np.empty(2, np.int64)
        comm.all_to_all_dynamic(rows, np.array([1, 1]), out=out, recv_counts=counts)
        assert (out[0] == 0).all() and (out[1] == 1).all()


def test_dynamic_counts_share_that_plan_but_travel_in_packets(strict):
    run(2, routed, strict)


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
    _, plan = plait.init().internal.planning.plans(PlanKey("all_gather"))[-1]
    assert not plan.closing_barrier
    return any(step.stable for lane in plan.lanes for step in lane)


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
