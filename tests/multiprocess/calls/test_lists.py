"""A list of one array for each rank, in the place of an array of blocks."""

import numpy as np
import pytest

import plait
from tests.support import job


def block(source, target, rows):
    return np.random.default_rng([source, target]).integers(0, 99, (rows, 2)).astype(np.float32)


def placed(comm, array, way):
    """The same values in ordinary, strided or shared memory."""
    if way == 0:
        return array.copy()
    made = comm.empty(array.shape, array.dtype) if way == 1 else np.empty(array.shape[::-1], "f").T
    made[...] = array
    return made


def every_collective(comm):
    ranks, me = range(comm.size), comm.rank

    def listed(arrays):
        return [placed(comm, array, (me + i) % 3) for i, array in enumerate(arrays)]

    def check(found, expected):
        assert all(np.array_equal(*pair) for pair in zip(found, expected, strict=True))

    for rows in ([3] * comm.size, [0, 70_001, 5][: comm.size]):
        parts = [block(peer, 0, rows[peer]) for peer in ranks]
        for name in plait.algorithms.names("all_gather"):
            out = listed(map(np.zeros_like, parts))
            assert comm.all_gather(parts[me], out=out, algorithm=name, async_op=True).wait() is out
            check(out, parts)
            out = listed(part * (peer == me) for peer, part in enumerate(parts))
            check(comm.all_gather(out[me], out=out, algorithm=name), parts)
        # Ranks may differ in whether they use a list.
        out = listed(map(np.zeros_like, parts)) if me else None
        joined = comm.all_gather(parts[me], out=out, counts=rows)
        check([np.concatenate(joined) if me else joined], [np.concatenate(parts)])

        total = sum(block(peer, me, rows[me]) for peer in ranks)
        for name in plait.algorithms.names("reduce_scatter"):
            x = listed(block(me, peer, rows[peer]) for peer in ranks)
            check([comm.reduce_scatter(x, algorithm=name)], [total])
            check([comm.reduce_scatter(x, out=x[me], algorithm=name)], [total])

        out = listed(map(np.zeros_like, parts))
        gathered = comm.gather(parts[me], 0, out=out, counts=rows)
        assert gathered is (None if me else out)
        check(out, [part * (me == 0) for part in parts])
        mine = comm.scatter(listed(parts), 0, out=np.zeros_like(parts[me]), counts=rows)
        check([mine], [parts[me]])

        x = listed(block(me, peer, rows[peer] + rows[me]) for peer in ranks)
        expected = [block(peer, me, rows[peer] + rows[me]) for peer in ranks]
        check(comm.all_to_all(x, out=listed(map(np.zeros_like, x))), expected)
        check(comm.all_to_all(x, out=x), expected)


@pytest.mark.parametrize(("size", "transport"), [(1, "shm"), (2, "shm"), (3, "shm"), (3, "tcp")])
def test_every_collective(size, transport):
    job.run(size, every_collective, env=job.TRANSPORTS[transport])


def refusals(comm):
    x, whole = np.ones(2), np.zeros(3)
    frozen = np.zeros(2)
    frozen.flags.writeable = False
    for cause, call in [
        ("list of 1", lambda: comm.all_gather(x, out=[x])),
        (r"out\[1\] must be an array", lambda: comm.all_gather(x, out=[np.zeros(2), None])),
        (r"out\[1\] is a read-only", lambda: comm.all_gather(x, out=[np.zeros(2), frozen])),
        ("share memory", lambda: comm.all_gather(x, out=[whole[:2], whole[1:]])),
        ("has type .*the type of its other", lambda: comm.reduce_scatter([x, x.astype(int)])),
        ("has shape", lambda: comm.reduce_scatter([np.ones((2, 2)), np.ones((2, 3))])),
        ("has shape", lambda: comm.scatter([x, whole], comm.rank, out=np.zeros(2))),
        ("both x and out", lambda: comm.all_to_all([x, x])),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            call()
    assert not whole.any() and comm.all_reduce(1) == 2


def test_refusals():
    job.run(2, refusals)
