"""Objects, whose long buffers travel apart from their pickles."""

import copyreg
import pickle
import threading
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest

import plait
from plait import _native
from tests.support import job

LONG = 70_001


def noise(length, seed=0):
    return np.random.default_rng(seed).bytes(length)


def frozen(array):
    array.flags.writeable = False
    return array


def described(value):
    """All that should arrive as `pickle` would have it."""
    if isinstance(value, list | tuple):
        return type(value), [described(each) for each in value]
    if not isinstance(value, np.ndarray):
        return type(value), value
    flags = [value.flags[name] for name in ("W", "A", "C", "F")]
    dtype = value.dtype, value.dtype.metadata
    return type(value), dtype, value.shape, flags, value.tobytes()


def samples(rank):
    floats = np.arange(LONG + rank, dtype="f4")
    texts = ["x" * LONG, "é" * LONG, "\ud800" * LONG]
    yield from [None, noise(LONG, rank), bytearray(noise(LONG)), *texts]
    yield [1, noise(LONG, rank), bytearray(noise(LONG + 1)), floats, *texts, noise(LONG * rank)]
    yield [
        floats[: 16_400 + index].astype("u1") for index in range(40 if rank == 1 else 2)
    ]  # A long manifest.
    yield list(range(15_000 * rank))
    for length in (0, 6, 18_000):
        flat = np.arange(length)
        square = flat.reshape(3, length // 3)
        kinds = [flat.astype(name) for name in ("?", "q", "e", "D", ">i4", "M8[s]", "U2", "i2,i1")]
        tagged = flat.astype(np.dtype("f4", metadata={"unit": "m"}))
        others = [flat.astype(ml_dtypes.bfloat16), flat.view(np.recarray), np.array(1.5)]
        yield [*kinds, *others, tagged, square, square.T, flat[::2], frozen(flat.copy())]


def every_call(comm):
    rank, size = comm.rank, comm.size
    for values in zip(*map(samples, range(size)), strict=True):
        mine = values[rank]
        copies = [described(pickle.loads(pickle.dumps(value, 5))) for value in values]
        for async_op in (False, rank != 1):
            results = [
                comm.broadcast_object(mine, 1, async_op=async_op),
                comm.all_gather_object(mine, async_op=async_op),
                comm.gather_object(mine, 2, async_op=async_op),
                comm.scatter_object(None if rank else values, async_op=async_op),
            ]
            shared, everyones, gathered, own = plait.wait_all(results) if async_op else results
            assert shared is mine if rank == 1 else described(shared) == copies[1]
            assert list(map(described, everyones)) == copies and described(own) == copies[rank]
            assert list(map(described, gathered)) == copies if rank == 2 else gathered is None
        sent = comm.send_object(mine, (rank + 1) % size, async_op=True)
        assert described(comm.recv_object()) == copies[rank - 1] and sent.wait() is None


@job.every_layout
def test_an_object_arrives_as_pickle_would_copy_it(transport):
    job.run(3, every_call, env=transport)


def at_every_boundary(comm):
    for length in [
        *range(180, 260),
        *range(4040, 4090),
        *range(16_383, 16_386),
        *range(65_500, 65_540),
    ]:
        values = [noise(length), ["a" * length]]
        assert comm.all_gather_object(values[comm.rank]) == values
        assert comm.scatter_object(values, 1) == values[comm.rank]
        assert comm.broadcast_object(values[length % 2]) == values[length % 2]


def test_lengths_around_every_limit():
    job.run(2, at_every_boundary)


def calls_for(comm, value):
    before = _native.count_collectives(comm)
    comm.broadcast_object(value)
    return _native.count_collectives(comm) - before


def sparing(comm):
    assert calls_for(comm, {"step": 1, "loss": 0.5}) == 1
    assert [calls_for(comm, bytes(length)) for length in (999, 999, 9, 999, 9, 9, 999)] == [
        2,
        1,
        1,
        1,
        1,
        1,
        2,
    ]
    assert calls_for(comm, [np.ones(100) for _ in range(500)]) == 2
    nbytes = 4 << 20
    value = [np.ones(nbytes, "u1") for _ in range(3)]
    for call in (
        lambda: comm.broadcast_object(value),
        lambda: comm.recv_object(0) if comm.rank else comm.send_object(value, 1),
    ):
        tracemalloc.start()
        call()
        assert tracemalloc.get_traced_memory()[1] < (3 * comm.rank + 0.5) * nbytes
        tracemalloc.stop()

    tracemalloc.start()
    work = comm.all_gather_object([value[0], value[0][:LONG]], async_op=True)
    pairs = work.wait()
    kept = pairs[0][1]
    pairs.clear()
    assert tracemalloc.get_traced_memory()[0] < nbytes and kept.all()

    watched = weakref.ref(short := np.ones(3))
    comm.all_gather_object([short])
    del short
    assert watched() is None


def test_nothing_is_copied_or_kept_without_need():
    job.run(2, sparing)


def changing_at_once(comm, late):
    def fresh():
        return [np.arange(LONG), bytearray(noise(LONG))]

    value = fresh()
    works = [
        comm.all_gather_object(value, async_op=True),
        comm.send_object(value, 1 - comm.rank, async_op=True),
    ]
    value[0][:] = 0
    value[1].clear()
    late.wait()
    assert described(comm.recv_object()) == described(fresh())
    assert described(plait.wait_all(works)[0]) == described([fresh()] * 2)


def test_an_object_may_change_once_an_asynchronous_call_returns():
    job.run(2, changing_at_once, job.muster(2))


class Calling:
    """It makes a call of its own while it is being pickled."""

    def __init__(self, comm):
        self.comm = comm

    def __reduce__(self):
        return list, (self.comm.all_gather_object(noise(LONG)),)


def with_hooks(comm):
    inner = [noise(LONG)] * 2
    assert comm.all_gather_object([b"a" * LONG, Calling(comm)]) == [[b"a" * LONG, inner]] * 2
    shared = np.ones(LONG)
    first, second = comm.all_gather_object([shared, shared])[comm.rank]
    assert first is second and not np.shares_memory(first, shared)
    copyreg.pickle(np.ndarray, lambda array: (int, (array.size,)))
    assert comm.all_gather_object(shared) == [LONG] * 2


def test_pickles_own_rules_hold():
    job.run(2, with_hooks)


class Summing:
    def __init__(self, comm):
        self.comm = comm

    def __reduce__(self):
        return int, (self.comm.all_reduce(1),)


def helping_the_root_to_pickle(comm):
    if comm.rank:
        assert comm.all_reduce(1) == comm.broadcast_object() == 2
    else:
        comm.broadcast_object(Summing(comm))


def test_a_collective_during_the_roots_pickling_does_not_spoil_the_mac():
    job.run(2, helping_the_root_to_pickle, env=job.TCP)


def waiting_while_the_parts_are_freed(comm):
    """PyTorch lets other threads run while it frees a tensor. A finaliser stands in for one."""
    import torch

    def watched(*arguments, empty=torch.empty, **options):
        if (tensor := empty(*arguments, **options)).numel():
            weakref.finalize(tensor, lambda: seen.append(work.wait()))
        return tensor

    seen, torch.empty = [], watched
    work = comm.all_gather_object(torch.ones(LONG), async_op=True)
    result = work.wait()
    assert len(seen) == 1 and seen[0] is result


def test_a_second_wait_may_come_at_the_end_of_the_first():
    pytest.importorskip("torch")
    job.run(1, waiting_while_the_parts_are_freed, preload=("torch",))


def tensors(comm):
    import torch

    def facts(x):
        storage = x.untyped_storage()
        view = x.dtype, x.shape, x.stride(), x.storage_offset(), x.requires_grad, x.is_conj()
        return type(x), view, vars(x), storage.nbytes(), storage.resizable(), x.tolist()

    for length in (0, 6, 6000):
        x = torch.arange(length, dtype=torch.float32)
        named = x.clone()
        named.note = "kept"
        value = [x, x[1::2], x.view(3, length // 3).T, x.bfloat16(), x > 2, (x * 1j).conj(), named]
        value += [x.clone().requires_grad_(), torch.nn.Parameter(x.clone())]
        expected = list(map(facts, pickle.loads(pickle.dumps(value, 5))))
        works = [comm.send_object(value, 1 - comm.rank, async_op=True)]
        works.append(comm.recv_object(async_op=True))
        for copy in (works[1].wait(), comm.all_gather_object(value)[0]):
            assert list(map(facts, copy)) == expected
        assert x.untyped_storage().resizable()
    big = torch.ones(1 << 20)
    tracemalloc.start()
    assert comm.broadcast_object(big).equal(big) and tracemalloc.get_traced_memory()[1] < 1 << 20


def test_a_tensor_arrives_as_pytorch_would_copy_it():
    pytest.importorskip("torch")
    job.run(2, tensors, preload=("torch",))


def forcing(comm):
    value = [comm.rank, noise(LONG)]
    everyones = [[rank, noise(LONG)] for rank in range(comm.size)]
    schedule = plait.compile(plait.algorithms.get("broadcast", "direct"), comm.size)
    assert comm.broadcast_object(value, algorithm=schedule) == everyones[0]
    assert comm.all_gather_object(value, algorithm="ring") == everyones
    assert comm.gather_object(1, algorithm="direct") == (None if comm.rank else [1] * comm.size)
    assert comm.scatter_object(everyones, algorithm="direct") == value
    for call in (comm.broadcast_object, comm.gather_object, comm.scatter_object):
        with pytest.raises(ValueError, match="nonsense"):
            call(everyones, algorithm="nonsense")
    for error, text, call in [
        (TypeError, "needs the argument 'obj'", comm.gather_object),
        (TypeError, "a sequence of one object", lambda: comm.scatter_object(None, comm.rank)),
        (ValueError, "1 entries for 3 ranks", lambda: comm.scatter_object([1], comm.rank)),
        (TypeError, "cannot pickle", lambda: comm.all_gather_object([noise(LONG), comm])),
    ]:
        before = _native.count_collectives(comm)
        with pytest.raises(error, match=text):
            call()
        assert _native.count_collectives(comm) == before + 1
    assert comm.all_gather_object(value) == everyones


def test_algorithms_and_bad_arguments():
    job.run(3, forcing)


def disagreeing(comm):
    with pytest.raises(plait.MismatchError, match=r"gather_object\(root 0\)"):
        comm.gather_object(1) if comm.rank else comm.all_gather_object(1)
        comm.barrier()


def test_ranks_that_make_different_calls_are_told():
    job.run(2, disagreeing)


def in_order(comm):
    values = [index if index % 3 else np.full(LONG, index) for index in range(12)]
    if comm.rank:
        works = [comm.send_object(value, 0, 5, async_op=True) for value in values]
        comm.send_object("first", 0, 6)
        return plait.wait_all(works)
    assert comm.probe(tag=6)[:3] == (1, 6, np.dtype(object))
    assert comm.recv_object(1, 6) == "first"
    works = [comm.recv_object(None, None, async_op=True) for _ in values]
    assert described([work.wait() for work in works[::-1]]) == described(values[::-1])
    assert works[0].wait() is works[0].wait() and comm.probe(block=False) is None


@pytest.mark.parametrize("env", [job.SHM, job.TCP], ids=["shm", "tcp"])
def test_messages_keep_their_order(env):
    job.run(2, in_order, env=env)


def receiving_ahead(comm):
    for value in samples(1):
        work = comm.recv_object(tag=None, async_op=True)
        comm.send_object(value, 1 - comm.rank, 3)
        comm.barrier()
        assert described(work.wait()) == described(pickle.loads(pickle.dumps(value, 5)))


@pytest.mark.parametrize("env", [job.SHM, job.TCP], ids=["shm", "tcp"])
def test_a_send_does_not_wait_for_its_receivers_wait(env):
    job.run(2, receiving_ahead, env=env)


def among_threads(comm):
    def send_or_receive(thread):
        for index in range(10):
            if comm.rank:
                number = comm.rank * 1000 + thread * 10 + index
                comm.send_object([number, np.full(LONG, number), np.full(LONG, -number)], 0)
                continue
            for _ in range(2):
                number, first, second = comm.recv_object()
                seen.append(number if (first == number).all() and (second == -number).all() else 0)

    seen = []
    threads = [threading.Thread(target=send_or_receive, args=[index]) for index in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert comm.rank or sorted(seen) == [*range(1000, 1030), *range(2000, 2030)]


def test_threads_do_not_get_each_others_parts():
    job.run(3, among_threads)


def confusing(comm, sends_object):
    expected = (
        "sent an object .* expects uint8"
        if sends_object
        else r"sent uint8\[\d+\] .* expects object"
    )
    data = np.frombuffer(pickle.dumps(1), "u1")
    with pytest.raises(plait.MismatchError, match=expected):
        if comm.rank:
            comm.send_object(1, 0) if sends_object else comm.send(data, 0)
            comm.barrier()
        else:
            comm.recv(np.empty(comm.probe().length, "u1")) if sends_object else comm.recv_object()


@pytest.mark.parametrize("sends_object", [False, True])
def test_an_array_is_not_an_object(sends_object):
    job.run(2, confusing, sends_object)


def closing_before_the_receive(comm):
    group = comm.split(0, comm.rank)
    if comm.rank:
        comm.barrier()
        assert group.recv_object() == [noise(1 << 21), noise(1 << 21, 1)]
    else:
        group.send_object([noise(1 << 21), noise(1 << 21, 1)], 1, async_op=True)
        group.close()
        comm.barrier()
    comm.close()


def test_an_objects_send_goes_on_after_one_of_several_communicators_closes():
    job.run(2, closing_before_the_receive, deadline=20)
