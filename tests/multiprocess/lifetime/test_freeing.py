"""Memory that its owner frees, moves or leaves behind while a call is using it."""

import array
import ctypes
import gc
import mmap
import os
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest

import plait
from tests.multiprocess.calls.test_concurrency import holdings
from tests.support import job
from tests.support.shell import wait_until

# The allocator maps so much apart and unmaps it when it is freed, so a late use is a crash.
BYTES = 33 << 20
NOTHING = np.empty(0)
MOVED = "given other storage while the call was in flight"
RESIZED = "storage was resized while the call was in flight"
handles = []


@contextmanager
def in_flight(comm, x, moves=False):
    """Rank 0 runs the block during an all-reduce of `x`, whose bytes are all 1."""
    work = comm.all_reduce(x, async_op=True)
    yield
    comm.send(NOTHING, 1)
    with pytest.raises(plait.PlaitError, match=MOVED) if moves else nullcontext():
        work.wait()
    handles.append(work)  # A finished call holds nothing, even if its handle is kept.


def partner(comm, calls):
    for _ in range(calls):
        comm.recv(NOTHING, 0)
        total = comm.all_reduce(np.ones(BYTES, np.uint8))
        assert total.min() == total.max() == 2


def resident(address):
    page = ctypes.c_size_t(address // mmap.PAGESIZE * mmap.PAGESIZE)
    state = ctypes.create_string_buffer(1)
    return ctypes.CDLL(None).mincore(page, ctypes.c_size_t(1), state) == 0 and state.raw[0] & 1


def buffers(comm):
    if comm.rank:
        return partner(comm, 7)
    mapped = mmap.mmap(-1, BYTES)
    mapped.write(b"\1" * BYTES)
    for x, free in [
        (bytearray(b"\1" * BYTES), bytearray.clear),
        (array.array("B", b"\1" * BYTES), lambda x: x.append(0)),
        (mapped, lambda x: x.close()),
    ]:
        with in_flight(comm, x), pytest.raises(BufferError):
            free(x)
        assert x[-1] == 2
        free(x)

    for view in (lambda x: x, lambda x: x.reshape(-1)[:]):
        x = np.ones(BYTES, np.uint8)
        with in_flight(comm, view(x)), pytest.raises(ValueError, match="cannot resize"):
            x.resize(1, refcheck=False)
        x.resize(1, refcheck=False)

    mapped = mmap.mmap(-1, BYTES)
    mapped.write(b"\1" * BYTES)
    with in_flight(comm, np.ndarray(BYTES, np.uint8, mapped)), pytest.raises(BufferError):
        mapped.close()
    mapped.close()

    x = comm.empty(BYTES, np.uint8)
    x.fill(1)
    comm.all_reduce(x, async_op=True)
    del x
    gc.collect()
    comm.empty(BYTES, np.uint8).fill(7)  # It would take the other's place.
    comm.send(NOTHING, 1)


def test_a_buffer_cannot_be_freed_under_a_call():
    job.run(2, buffers)


def tensors(comm):
    if comm.rank:
        return partner(comm, 3)
    import torch

    for free in [lambda x: x.set_(), lambda x: setattr(x, "data", x.new_empty(0))]:
        x = torch.ones(BYTES, dtype=torch.uint8)
        middle = x.data_ptr() + BYTES // 2
        with in_flight(comm, x, moves=True):
            free(x)
            assert resident(middle)
        assert not resident(middle)

    x = torch.ones(BYTES, dtype=torch.uint8)
    middle = x.data_ptr() + BYTES // 2
    with in_flight(comm, x):
        pass
    assert x.min() == 2
    x.untyped_storage().resize_(0)
    assert not resident(middle)


def test_a_tensors_memory_lasts_as_long_as_its_call_and_no_longer():
    pytest.importorskip("torch")
    job.run(2, tensors, preload=("torch",))


def resized(comm, received):
    """Each resize comes after the call's last access, since any earlier one frees memory in use."""
    import torch

    for resize in [
        lambda x: x.untyped_storage().resize_(0),
        lambda x: x.resize_(1 << 20),
        lambda x: x.share_memory_(),
    ]:
        for root in (0, 1):  # Rank 0's tensor is read, and then written.
            x = torch.full([1], comm.rank + 1, dtype=torch.uint8)
            if comm.rank:
                received.wait()
                comm.barrier()
                comm.broadcast(x, root)
                received.wait()
                continue
            comm.barrier(async_op=True)  # So that the call outlasts its statement.
            work = comm.broadcast(x, root, async_op=True)
            received.wait()
            received.wait()
            wait_until(lambda x=x, root=root: x.item() == root + 1, 20)
            resize(x)
            with pytest.raises(plait.PlaitError, match=f"broadcast on rank 0 .*{RESIZED}"):
                work.wait()


def test_wait_raises_if_the_storage_of_an_input_or_an_output_was_resized():
    pytest.importorskip("torch")
    job.run(2, resized, job.muster(2), preload=("torch",))


def new_storage(comm):
    import torch

    def call(start, change):
        """Rank 1 joins only once rank 0 has changed its tensors."""
        x, out, counts = torch.ones(2, 2), torch.zeros(2, 2, 2), torch.zeros(2, dtype=torch.int64)
        if comm.rank:
            comm.recv(NOTHING, 0)
        comm.barrier(async_op=True)  # Or a root's call would be over at once.
        work = start(x, out, counts)
        if comm.rank == 0:
            change(x, out, counts)
            comm.send(NOTHING, 1)
        return work, x, out

    def outcome(work):
        try:
            work.wait()
        except plait.PlaitError as error:
            assert MOVED in str(error) and "on rank 0" in str(error)
            return "raises"

    peer, later = 1 - comm.rank, {"async_op": True}
    for written, start in [
        ("x", lambda x, out, n: comm.all_reduce(x, **later)),
        ("x", lambda x, out, n: comm.reduce(x, 0, **later)),
        ("", lambda x, out, n: comm.reduce(x, 1, **later)),
        ("x", lambda x, out, n: comm.broadcast(x, 1, **later)),
        ("", lambda x, out, n: comm.broadcast(x, 0, **later)),
        ("x", lambda x, out, n: (comm.send if comm.rank else comm.recv)(x, peer, 1, **later)),
        ("", lambda x, out, n: (comm.recv if comm.rank else comm.send)(x, peer, 1, **later)),
        ("x", lambda x, out, n: comm.sendrecv(out[0], peer, x, peer, 1, **later)),
        ("x", lambda x, out, n: comm.scatter(out.view(4, 2), out=x, **later)),
        ("x", lambda x, out, n: comm.all_gather(out[0], out=[x, out[1]], **later)),
        ("o", lambda x, out, n: comm.all_gather(x, out=out, **later)),
        (
            "on",
            lambda x, out, n: comm.all_to_all_dynamic(x, [1, 1], out=out, recv_counts=n, **later),
        ),
    ]:
        for place, name in enumerate("xon"):
            work, *_ = call(start, lambda *all, at=place: all[at].set_(all[at].clone()))
            assert outcome(work) == ("raises" if name in written and comm.rank == 0 else None)

    def summed(x, *_):
        return comm.all_reduce(x, **later)

    # The error outlasts later calls, which let go of the memory, and the tensor's return to it.
    old = []
    work, x, _ = call(summed, lambda x, *_: (old.append(x.data), setattr(x, "data", x.clone())))
    comm.barrier()
    comm.barrier()
    x.data = old[0] if old else x
    assert work.done() and outcome(work) == outcome(work) == (None if comm.rank else "raises")

    # Another shape of the same memory has the result, and after that the tensor is the caller's.
    work, x, _ = call(summed, lambda x, *_: setattr(x, "data", x.view(4)))
    assert work.wait().eq(2).all()
    x.set_()
    work.wait()

    # Closing finishes calls for the peers, who must not suffer for a result that nobody wants.
    _, x, _ = call(summed, lambda x, *_: x.set_())
    last = comm.all_reduce(np.ones(BYTES, np.uint8), **later)
    comm.close()
    assert last.wait().min() == 2


def test_wait_raises_if_a_tensor_that_the_call_writes_has_got_new_storage():
    pytest.importorskip("torch")
    job.run(2, new_storage, preload=("torch",))


def survivors(rank):
    before = holdings()
    with plait.init() as comm:
        kept, dropped = (comm.empty(1 << 20, np.uint8) for _ in range(2))
        kept.fill(1)
        dropped.fill(1)
        comm.all_reduce(kept)
        comm.barrier()
    assert holdings()[0] == before[0] and kept.min() == 2
    if not (child := os.fork()):
        del kept
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and kept.min() == 2
    # A second mapping of the same pages shows whether they have been given back.
    libc = ctypes.CDLL(None)
    libc.mremap.restype, libc.mremap.argtypes = ctypes.c_ssize_t, [ctypes.c_size_t] * 4
    page = (dropped.ctypes.data + (1 << 19)) // mmap.PAGESIZE * mmap.PAGESIZE
    alias = libc.mremap(page, 0, mmap.PAGESIZE, 1)
    assert alias != -1 and ctypes.string_at(alias, 1) == b"\1"
    del dropped
    assert ctypes.string_at(alias, 1) == b"\0" and kept.min() == 2


def test_a_shared_array_that_outlives_its_communicator_keeps_no_descriptor():
    job.run(2, survivors, init=False)
