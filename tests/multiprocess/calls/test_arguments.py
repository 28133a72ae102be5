"""A bad argument gets a clear error before anything is sent or overwritten."""

import inspect
import math
import pickle

import numpy as np
import pytest

import plait
from tests.support import job

RING_OF_THREE = plait.compile(plait.algorithms.get("all_reduce", "ring"), 3)
BROADCAST_FROM_ONE = plait.compile(plait.algorithms.get("broadcast", "direct"), 2, root=1)

# Each is given the communicator and a float64 array of shape (4, 3).
REFUSALS = [
    (lambda c, x: c.all_reduce(), TypeError, "needs the argument 'x'"),
    (lambda c, x: c.all_reduce([1, 2]), TypeError, "x must be an array.*not list"),
    (lambda c, x: c.all_reduce(x, "sum", x), TypeError, "at most 2 positional"),
    (lambda c, x: c.all_reduce(x, "sum", op="max"), TypeError, "multiple values.*'op'"),
    (lambda c, x: c.all_reduce(x, root=0), TypeError, "unexpected keyword argument 'root'"),
    (lambda c, x: c.all_reduce(x, "mean"), ValueError, "one of 'sum'.*not 'mean'"),
    (lambda c, x: c.all_reduce(x, max), TypeError, "one of 'sum'"),
    (lambda c, x: c.all_reduce(x, "bor"), TypeError, "'bor' is not defined.*float64"),
    (lambda c, x: c.all_reduce(x + 0j, "max"), TypeError, "'max' is not defined.*complex128"),
    (lambda c, x: c.all_reduce(x, out=x.T), ValueError, r"shape \(3, 4\).*needs shape \(4, 3\)"),
    (lambda c, x: c.all_reduce(x.astype("f4"), out=x), TypeError, "float64.*needs float32"),
    (lambda c, x: c.all_reduce(x, out=np.broadcast_to(x, x.shape)), TypeError, "out is a read-o"),
    (lambda c, x: c.all_reduce(np.ndarray(4, float, x, 0, [0])), ValueError, "share memory"),
    (lambda c, x: c.all_reduce(np.ma.array(x)), TypeError, "masked"),
    (lambda c, x: c.all_reduce(1.0, out=x), TypeError, "takes no out="),
    (lambda c, x: c.broadcast(x.astype(object)), TypeError, "broadcast_object"),
    (lambda c, x: c.broadcast(x.astype("T")), TypeError, "broadcast_object"),
    (lambda c, x: c.broadcast(None), TypeError, "broadcast needs x"),
    (lambda c, x: c.broadcast(np.str_("a")), TypeError, "not a number"),
    (
        lambda c, x: c.broadcast(np.zeros(2, "i,i,i")[["f0", "f2"]], 1 - c.rank),
        ValueError,
        "other fields",
    ),
    (lambda c, x: c.broadcast(x, 2), ValueError, "root 2 is not among ranks 0 to 1"),
    (lambda c, x: c.broadcast(x, -1), ValueError, "root -1"),
    (lambda c, x: c.broadcast(x, 2**70), ValueError, "is not among"),
    (lambda c, x: c.broadcast(x, 0.0), TypeError, "root must be an integer, not float"),
    (lambda c, x: c.broadcast_object(1, 2), ValueError, "root 2"),
    (lambda c, x: c.all_gather(x, out=x), ValueError, r"needs shape \(8, 3\)"),
    (lambda c, x: c.all_gather(x, counts=[4]), ValueError, "1 entries for 2 ranks"),
    (lambda c, x: c.all_gather(x, counts=[3, 3]), ValueError, r"3 rows, but its x has shape"),
    (lambda c, x: c.all_gather(x, counts=[4, -4]), ValueError, "holds -4"),
    (lambda c, x: c.all_gather(x, counts=[4.0, 4.0]), TypeError, "must be an integer"),
    (lambda c, x: c.all_gather(x, counts="all"), ValueError, "or 'auto'"),
    (lambda c, x: c.all_gather(x, counts=4), TypeError, "a number of rows for each rank"),
    (lambda c, x: c.reduce_scatter(x.T), ValueError, "does not split into 2"),
    (lambda c, x: c.reduce_scatter(x, counts=[1, 2]), ValueError, "adds up to 3 rows"),
    (lambda c, x: c.scatter(x), TypeError, "needs the argument 'out'"),
    (lambda c, x: c.scatter(None, c.rank, out=x), TypeError, "x must be an array"),
    (lambda c, x: c.scatter(x, c.rank, out=x[:1]), ValueError, r"needs shape \(2, 3\)"),
    (lambda c, x: c.all_to_all(x, send_counts=[1, 1]), ValueError, "send_counts adds up to 2"),
    (lambda c, x: c.all_to_all(x, recv_counts=[1, 1]), ValueError, "sends itself 2 rows"),
    (lambda c, x: c.all_reduce(x, algorithm="rung"), ValueError, "choose from one_shot"),
    (lambda c, x: c.all_reduce(x, algorithm=["ring"]), TypeError, "a name, an algorithm or"),
    (lambda c, x: c.run(RING_OF_THREE, x), ValueError, "on 3 ranks, but the call is.*2 ranks"),
    (lambda c, x: c.run("ring", x), TypeError, "expected a schedule"),
    (lambda c, x: c.all_gather(x, algorithm=BROADCAST_FROM_ONE), ValueError, "call is all_gather"),
    (lambda c, x: c.broadcast(x, algorithm=BROADCAST_FROM_ONE), ValueError, "root 1, but.*root 0"),
    (lambda c, x: c.send(x, 2), ValueError, "dst 2"),
    (lambda c, x: c.send(x, 0, tag=-1), ValueError, "tag must be"),
    (lambda c, x: c.recv(b"abc"), TypeError, "read-only bytes"),
    (lambda c, x: c.split(1.5), TypeError, "color must be"),
    (lambda c, x: c.empty(-1, float), ValueError, "cannot have shape"),
    (lambda c, x: c.barrier(async_op=True).wait(-1), ValueError, "timeout cannot be -1"),
    (lambda c, x: pickle.dumps(c), TypeError, "cannot be pickled"),
]


def refuse_all(comm):
    x = np.arange(12.0).reshape(4, 3)
    for call, error, text in REFUSALS:
        with pytest.raises(error, match=text):
            call(comm, x)
        assert x.ravel().tolist() == list(range(12))
        assert comm.all_reduce(np.ones(2)).tolist() == [2, 2]


def test_ranks_that_all_make_a_bad_call_carry_on():
    job.run(2, refuse_all)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"rank": 2, "size": 2}, ValueError, "no rank 2 in a world of size 2"),
        ({"rank": 1}, ValueError, "size= or set WORLD_SIZE"),
        ({"size": 2}, ValueError, "rank= or set RANK"),
        ({"rank": 0, "size": 2}, ValueError, "MASTER_ADDR and MASTER_PORT, or pass store="),
        ({"timeout": 0}, ValueError, "positive"),
        ({"timeout": math.nan}, ValueError, "positive"),
        ({"timeout": "5"}, TypeError, "number of seconds"),
        ({"store": {}}, TypeError, "get and set"),
    ],
)
def test_init_refuses(no_launcher, arguments, error, text):
    with pytest.raises(error, match=text):
        plait.init(**arguments)


def test_native_methods_have_signatures(alone):
    signature = "(x, op='sum', *, out=None, async_op=False, algorithm=None, precision=None)"
    assert str(inspect.signature(alone.all_reduce)) == signature
