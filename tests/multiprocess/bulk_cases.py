"""Ranks' parts in the tests of the fabric's zero-copy transfers, on any provider.

Each takes a communicator, and a function that gives the bytes which this process has registered.
"""

import ctypes
import mmap
import os
import signal
import tempfile
import threading
import time
from functools import partial

import numpy as np
import pytest

import plait
from tests.support import job
from tests.support.shell import wait_until

LENGTH = 3 << 20

_MAP_FIXED, _MAP_FIXED_NOREPLACE = 0x10, 0x100000
_MREMAP_MAYMOVE, _MREMAP_FIXED, _MREMAP_DONTUNMAP = 1, 2, 4

libc = ctypes.CDLL(None)
libc.mmap.restype = libc.mremap.restype = ctypes.c_long


def call(function, *arguments):
    result = function(*map(ctypes.c_long, arguments))
    assert result != -1
    return result


def map_pages(at=0, length=LENGTH):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (_MAP_FIXED if at else 0)
    return call(libc.mmap, at, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)


def view(address, length=LENGTH):
    return np.ctypeslib.as_array((ctypes.c_uint8 * length).from_address(address))


def start():
    """A communicator whose fabric makes zero-copy transfers."""
    comm = plait.init()
    assert not (why := comm.internal.endpoints[comm.rank].why_copied), why
    return comm


def send(comm, x):
    comm.send(x, 1) if comm.rank == 0 else comm.recv(x, 0)


def broadcast(comm, x):
    comm.broadcast(x)


def check(comm, x, value, move=send):
    x[:] = value if comm.rank == 0 else 0
    move(comm, x)
    assert (x == value).all()


def connect(comm, registered, move=send):
    """Packets carry the payloads until the bulk connection is there. Returns a registered array."""
    x, before = view(map_pages()), registered()

    def is_registered():
        move(comm, x)
        return comm.all_reduce(registered() - before >= LENGTH, "min")

    wait_until(is_registered, 20)
    move(comm, x)  # Packets may have been registered too, so that was not yet proof for all of it.
    return x


def _move(source, target, flags=0):
    call(libc.mremap, source, LENGTH, LENGTH, _MREMAP_MAYMOVE | _MREMAP_FIXED | flags, target)


def _among_many_changes(address):
    call(libc.madvise, address, LENGTH // 2, mmap.MADV_DONTNEED)
    for _ in range(1100):  # More than are remembered.
        call(libc.madvise, address + LENGTH - mmap.PAGESIZE, mmap.PAGESIZE, mmap.MADV_DONTNEED)


# Each leaves other pages at the same address.
REPLACEMENTS = {
    "munmap": lambda at: (call(libc.munmap, at, LENGTH), map_pages(at)),
    "fixed mmap": map_pages,
    "MADV_DONTNEED": lambda at: call(libc.madvise, at, LENGTH, mmap.MADV_DONTNEED),
    "mremap away": lambda at: _move(at, map_pages(), _MREMAP_DONTUNMAP),
    "mremap onto": lambda at: _move(map_pages(), at),
    "many changes": _among_many_changes,
    "one page": lambda at: map_pages(at + LENGTH // 2, mmap.PAGESIZE),
}


def replacing_pages(comm, registered):
    x = connect(comm, registered)
    for value, (how, replace) in enumerate(REPLACEMENTS.items(), 1):
        replace(x.ctypes.data)
        x[:] = value * (comm.rank == 0)
        send(comm, x)
        assert (x == value).all(), how
        assert registered() >= LENGTH, how


def freeing_and_allocating(comm, registered):
    connect(comm, registered)
    before = registered()
    for allocate in (np.empty, comm.empty):
        addresses = []
        for value in range(1, 5):
            check(comm, x := allocate(33 << 20, np.uint8), value)  # Too long for malloc to keep.
            addresses.append(x.ctypes.data)
            assert registered() - before >= x.nbytes
            del x
            comm.split(0).close()  # That gives back the pages that are kept for `comm.empty`.
            wait_until(lambda: registered() - before < 16 << 20)
        assert len(set(addresses)) < len(addresses), "no address was used again"


def cutting_a_file(comm, registered):
    """No report comes of this, so such memory is never registered."""
    connect(comm, registered)
    with tempfile.TemporaryFile() as file:
        file.truncate(LENGTH)
        x = np.frombuffer(mmap.mmap(file.fileno(), LENGTH), np.uint8)
        # On each rank in turn, since a sender that cannot register leaves the receiver no choice.
        for value, owner in enumerate((0, 0, 1, 1), 1):
            check(comm, x if comm.rank == owner else view(map_pages()), value)
            file.truncate(0)
            file.truncate(LENGTH)


def resizing_a_mapping(comm, registered):
    connect(comm, registered)
    memory = mmap.mmap(-1, 2 * LENGTH, mmap.MAP_PRIVATE)
    check(comm, np.frombuffer(memory, np.uint8, LENGTH, LENGTH // 2), 1)
    memory.resize(40 * LENGTH)
    check(comm, np.frombuffer(memory, np.uint8, LENGTH, LENGTH // 2), 2)


def forking(comm, registered):
    x = connect(comm, registered)
    check(comm, x, 1)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.read(reader, 1)
        is_kept = (x == 1).all()
        libc.munmap(ctypes.c_long(x.ctypes.data), ctypes.c_long(LENGTH))  # Nobody would read of it.
        os._exit(int(not is_kept))
    try:
        check(comm, x, 2)
    finally:
        os.write(writer, b".")
    assert os.waitpid(child, 0)[1] == 0


def beside_a_thread_that_frees(comm, registered):
    """The address that one thread unmaps is used by another, before `munmap` has returned."""
    x = connect(comm, registered)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED_NOREPLACE
    access = mmap.PROT_READ | mmap.PROT_WRITE
    arguments = [*map(ctypes.c_long, (x.ctypes.data, LENGTH, access, flags, -1, 0))]
    for value in range(1, 20):
        freeing = threading.Thread(target=call, args=(libc.munmap, x.ctypes.data, LENGTH))
        freeing.start()
        end = time.monotonic() + 30
        while libc.mmap(*arguments) != x.ctypes.data:
            assert time.monotonic() < end
        check(comm, x, value)
        freeing.join()


def aborting_a_receive(comm, registered):
    """The sender is frozen with a CTS on its way, and another group outlives the failure."""
    pids, group = comm.all_gather(os.getpid()), comm.split(0)
    x = connect(group, registered, broadcast)
    x[:] = 1 - comm.rank
    comm.barrier()
    if comm.rank == 0:
        with pytest.raises(plait.PlaitError):
            group.broadcast(x)
    else:
        job.until_waiting(group, 0)
        with job.frozen(pids[0]):
            job.when_waiting(group, group.abort)
            with pytest.raises(plait.PlaitError):
                group.broadcast(x)
            x[:] = 7
    check(comm, connect(comm, registered, broadcast), 3, broadcast)
    assert comm.rank == 0 or (x == 7).all()


def aborting_a_send(comm, registered):
    group = comm.split(0)
    x = connect(group, registered)
    x[:] = 1 - comm.rank
    pids = comm.all_gather(os.getpid())
    if comm.rank == 0:
        job.until_waiting(group, 1)
        with job.frozen(pids[1]):
            job.when_waiting(group, group.abort)
            with pytest.raises(plait.PlaitError):
                group.send(x, 1)
            x[:] = 66
    else:
        with pytest.raises(plait.PlaitError):
            group.recv(x, 0)
        assert 66 not in x
    check(comm, connect(comm, registered), 3)


def disagreeing(comm, registered):
    x = connect(comm, registered, broadcast)
    x[:] = 1 - comm.rank
    with pytest.raises(plait.MismatchError):
        comm.broadcast(x[comm.rank :])
    assert (x == 1 - comm.rank).all()


def losing_a_rank(comm, registered):
    """For three ranks, of which the last is killed while payloads are under way."""
    x = connect(comm, registered, lambda comm, x: comm.all_reduce(x))
    if comm.rank == 2:
        threading.Thread(
            target=lambda: (time.sleep(0.2), os.kill(os.getpid(), signal.SIGKILL))
        ).start()
    with pytest.raises(plait.PeerLostError) as caught:
        while True:
            x[:] = 1
            assert (comm.all_reduce(x) == 3).all()
    assert caught.value.ranks == [2]


def composed_calls(comm):
    """Calls of LENGTH for each rank, with what each one's arrays must hold afterwards."""
    size, count = comm.size, LENGTH // 4
    x, out = (view(map_pages(length=size * LENGTH), size * LENGTH).view(np.int32) for _ in "xo")
    ranks, counts = np.repeat(np.arange(size), count), [count] * size
    gather = partial(comm.all_gather, x[:count], out=out, algorithm="hierarchical")
    add = partial(comm.all_reduce, x, algorithm="hierarchical_two_shot")
    swap = partial(comm.all_to_all, x, out=out, send_counts=counts, recv_counts=counts)
    for call, result, wanted in (
        (gather, out, ranks),
        (add, x, sum(range(size))),
        (swap, out, ranks),
    ):

        def checked(call=call, result=result, wanted=wanted):
            x[:], out[:] = comm.rank, -1
            call()
            assert (result == wanted).all()

        yield checked, x, out


def over_the_bound(comm, registered):
    """For a communicator that may register twice LENGTH."""
    connect(comm, registered)
    before = registered()
    for value in (1, 2):
        check(comm, view(map_pages(length=8 * LENGTH), 8 * LENGTH), value)
    return registered() - before


FOR_TWO_RANKS = (
    replacing_pages,
    freeing_and_allocating,
    cutting_a_file,
    resizing_a_mapping,
    forking,
    beside_a_thread_that_frees,
    aborting_a_receive,
    aborting_a_send,
    disagreeing,
)
