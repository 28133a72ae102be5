"""Where kernels cannot serve, arrays go through the host, with one warning."""

import sys
import warnings
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import plait
from plait.language.collectives import COLLECTIVES
from tests.multiprocess.cases import check_call
from tests.multiprocess.gpu import ranks
from tests.multiprocess.gpu.ranks import array, tensor
from tests.multiprocess.gpu.test_values import shift
from tests.support import job
from tests.support.patching import patch

pytestmark = pytest.mark.slow


def warnings_of(comm, function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(comm)
    return [(str(each.message), each.filename) for each in caught if each.category is UserWarning]


def everything(comm):
    from plait.gpu.executor import staging

    assert array(comm.sendrecv(own := tensor([7]), comm.rank, own)) == 7
    patch(staging, "PIECE_BYTES", 1 << 20 if ranks.ON_GPU else 4096)
    for seed, collective in enumerate([*COLLECTIVES] * 12):
        check_call(comm, seed, collective, None, kind=ranks.Placed)
    x = np.arange(5000, dtype=np.float32) + comm.rank
    shifted = comm.run(plait.compile(shift, comm.size), tensor(x))
    assert (array(shifted) == x - comm.rank + (comm.rank - 1) % comm.size).all()
    lossy = array(comm.all_gather(tensor(x), precision="fp8"))
    assert np.array_equal(lossy, comm.all_gather(x, precision="fp8"))

    # A later call sees the result of one that nobody has waited for, as does a barrier's caller.
    comm.all_reduce(y := tensor(np.ones(3000, np.int32)), async_op=True)
    comm.all_reduce(y, async_op=True)
    comm.barrier()
    assert (array(y) == comm.size**2).all()
    # But a call on another part of the same array does not wait for it.
    halves = tensor(np.full((2, 4), comm.rank))
    if comm.rank == 1:
        comm.recv(halves[1], 0, async_op=True)
        comm.recv(np.empty(1), 0, tag=1)
    work = comm.all_reduce(halves[0], async_op=True)
    if comm.rank == 0:
        comm.send(halves[1], 1)
        comm.send(np.empty(1), 1, tag=1)
    work.wait()
    comm.barrier()
    assert array(halves)[:, 0].tolist() == [3, 2 * (comm.rank == 2)]
    with pytest.raises(plait.MismatchError, match=r"all_reduce\(int8\[6291456\], sum\) on a GPU"):
        comm.all_reduce(tensor(np.ones((5 + (comm.rank > 0)) << 20, np.int8)))


def test_between_hosts():
    for ((text, _),) in ranks.run(3, warnings_of, everything, env=job.two_hosts):
        assert "through the host" in text and "do not all share one host's memory" in text


def without_kernels(comm):
    peer, x = 1 - comm.rank, np.arange(12, dtype=np.float32).reshape(3, 4)
    for _ in range(2):
        receiving = comm.recv((box := tensor(x * 0)).T, async_op=True)
        comm.send(tensor(x.T + comm.rank), peer)
        assert receiving.wait() == peer and (array(box) == x + peer).all()
        assert comm.sendrecv(box, peer, box) is box and (array(box) == x + comm.rank).all()
        assert (comm.sendrecv(box, peer, np.empty_like(x)) == x + peer).all()
        small = tensor(np.full(5, 1.5, ml_dtypes.float8_e4m3fn))
        assert (array(comm.all_reduce(small)) == 3).all()
        assert (array(comm.all_gather(small)) == 3).all()
        assert array(comm.all_reduce(tensor([3 + 2 * comm.rank]), "avg")) == 4

    # By a kernel, through the host, and as a message.
    for kind, start in [
        (box, comm.all_reduce),
        (small, comm.all_reduce),
        (box, lambda y, **options: comm.sendrecv(box, peer, y, **options)),
    ]:
        work = start(moved := kind.clone(), async_op=True)
        moved.data = kind.clone()
        with pytest.raises(plait.PlaitError, match="given other storage"):
            work.wait()

    # The peers of a pending kernel may be waiting for a message, so only collectives follow it.
    with mock.patch.object(comm.internal.gpu._streams, "follow") as follow:
        comm.sendrecv(box, peer, box)
        assert not follow.called
        comm.all_reduce(small)
        assert follow.called


def test_calls_that_have_no_kernel():
    for found in ranks.run(2, warnings_of, without_kernels):
        assert [(text.partition("because ")[2], file) for text, file in found] == [
            ("send and recv have no kernels", __file__),
            ("no kernel has the sum of float8_e4m3fn", __file__),
            ("no kernel has the avg of int64", __file__),
        ]


def sabotaged(comm, how):
    from plait.gpu.device import Device
    from plait.gpu.executor import kernels, startup

    if how == "silence":
        patch(startup, "_SELF_TEST_SECONDS", 2.0)
    choose = kernels.variant_of
    if comm.rank == 1 and how == "wrong sum":
        patch(kernels, "variant_of", lambda *call: choose(*call)._replace(op="max"))
    elif comm.rank == 1 and how == "silence":
        patch(kernels.Kernels, "run", lambda *_: None)
    elif comm.rank == 1 and how == "no Triton":
        require = Device.require_compiler
        patch(
            Device,
            "require_compiler",
            lambda self: (sys.modules.update(triton=None), require(self)),
        )

    def add(comm):
        for _ in range(2):
            assert array(comm.all_reduce(tensor([1.0 + comm.rank]))) == 3

    return warnings_of(comm, add)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("wrong sum", "rank 1 failed the kernels' self-test: 36861 sums differ"),
        ("silence", "rank 0 failed the kernels' self-test: it did not end within 2 s"),
        ("no Triton", "Triton is missing"),
    ],
)
def test_a_rank_whose_kernels_do_not_work(how, words):
    for ((text, _),) in ranks.run(2, sabotaged, how, self_test=True):
        assert words in text
