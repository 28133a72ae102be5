"""Kernels are loaded before any can spin, and launched only where all their blocks are resident."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import plait
from plait.runtime import lifetime
from plait.runtime.callbacks import start_gpu
from tests.frameworks.pytorch.spellings import cpu_backend
from tests.multiprocess.gpu import ranks
from tests.multiprocess.gpu.ranks import array, tensor
from tests.multiprocess.gpu.test_host_path import warnings_of

pytestmark = pytest.mark.slow


def device_class():
    if ranks.ON_GPU:
        from plait.gpu.hardware import Gpu

        return Gpu
    from plait.gpu.interpreter import Interpreter

    return Interpreter


def with_facts(**facts):
    """The device as it is, but for these."""
    begin = device_class().__init__

    def pretend(device, *arguments):
        begin(device, *arguments)
        vars(device).update(facts)

    return mock.patch.object(device_class(), "__init__", pretend)


def no_loading():
    return mock.patch.object(device_class(), "load", side_effect=AssertionError("it loads"))


def ones(count, dtype):
    return torch.ones(count, dtype=dtype, device=tensor([0]).device)


def routed(comm, dtype, **options):
    counts, padded = tensor([1, 1]), ones(2 * 32, dtype).view(2, 1, 32)
    rows, indices = ones(32, dtype).view(1, 32), tensor([0, 0])
    comm.all_to_all_combine(
        padded, counts, out=rows, recv_counts=counts, indices=indices, **options
    )
    assert (rows == 2).all()


def usual_calls(comm):
    comm.all_reduce(ones(1, torch.float32))
    with no_loading():
        for dtype in torch.float32, torch.bfloat16, torch.float16:
            assert (comm.all_reduce(ones(3, dtype), "avg", algorithm="ring") == 1).all()
            routed(comm, dtype)
        assert (comm.all_reduce(ones(100_000, torch.bfloat16)) == 2).all()
        assert (comm.all_reduce(ones(64, torch.float32), precision="int8") == 2).all()
        assert comm.all_gather(ones(3, torch.int8)).tolist() == [1] * 6
        assert comm.broadcast(ones(2, torch.complex64), 1).tolist() == [1, 1]


def test_the_first_call_loads_the_usual_kernels():
    ranks.run(
        2, usual_calls, env={"PLAIT_PRECISION": "int8", "PLAIT_CHANNELS": "1"}, self_test=True
    )


def ahead(comm):
    for arguments, options, words in [
        (("float32", "total"), {}, "unknown op 'total'"),
        ((torch.float32, "bxor"), {}, "no bxor of float32"),
        ((np.int32,), {"precision": "fp8"}, "a precision is for float32"),
        ((), {"precision": "fp4"}, "unknown precision 'fp4'"),
    ]:
        with pytest.raises(ValueError, match=words):
            comm.compile_kernels(*arguments, **options)
    with pytest.raises(TypeError, match="no arrays of type object"):
        comm.compile_kernels(object)
    comm.compile_kernels(torch.int64, "max")
    comm.compile_kernels("bfloat16", precision="fp8")
    with no_loading():
        assert comm.all_reduce(tensor([comm.rank]), "max").item() == 1
        assert comm.reduce_scatter(tensor(np.full(20_000, comm.rank)), "max").min() == 1
        assert (comm.all_reduce(ones(64, torch.bfloat16), precision="fp8") == 2).all()
        routed(comm, torch.bfloat16, precision="fp8")
        with pytest.raises(AssertionError, match="it loads"):
            comm.all_reduce(tensor([1]), "min")
    return warnings_of(comm, lambda comm: comm.compile_kernels(torch.int64, "avg"))


def test_other_kernels_can_be_compiled_ahead():
    for ((text, file),) in ranks.run(2, ahead, env={"PLAIT_CHANNELS": "1"}):
        assert "no kernel has the avg of int64" in text and file == __file__


def disagree(comm):
    with pytest.raises(plait.MismatchError, match=r"rank 1 +compile_kernels\(int32, max\)"):
        comm.compile_kernels(torch.int32, "max" if comm.rank else "sum")


def test_ranks_must_ask_for_the_same_kernels():
    ranks.run(2, disagree)


def without_a_gpu(comm, is_needed):
    with mock.patch.object(torch.cuda, "is_available", return_value=False):
        refusal = pytest.raises(plait.PlaitError, match="needs a GPU")
        with refusal if is_needed else nullcontext():
            comm.compile_kernels()


@pytest.mark.parametrize("setting", ["", "host"])
def test_compiling_needs_a_gpu_unless_there_are_to_be_no_kernels(setting):
    ranks.run(1, without_a_gpu, not setting, env={"PLAIT_GPU": setting})


def through_pytorch(rank):
    dist.init_process_group("plait", store=dist.HashStore(), rank=0, world_size=1)
    with mock.patch.object(device_class(), "load") as load:
        cpu_backend().compile_kernels(torch.int32, "max")
    assert {call.kwargs.get("OP") for call in load.call_args_list} >= {"sum", "max"}
    dist.destroy_process_group()


def test_a_process_group_compiles_ahead():
    ranks.run(1, through_pytorch, init=False)


def lengths_in_turn(comm):
    comm.compile_kernels()
    streams, followers = comm.internal.gpu._streams, []
    aside, is_aside = streams.aside, []

    @contextmanager
    def noting(arrays):
        with aside(arrays) as stream:
            is_aside.append(True)
            yield stream
            is_aside.clear()

    with (
        mock.patch.object(streams, "aside", noting),
        mock.patch.object(streams, "follow", lambda: followers.append(bool(is_aside))),
    ):
        for count in 8, 9:
            comm.all_reduce(ones(count, torch.float32), async_op=True, algorithm="one_shot").wait()
    assert followers == [True, True]


def test_a_new_kind_of_asynchronous_call_does_not_hold_up_the_callers_stream():
    ranks.run(1, lengths_in_turn)


def on_a_small_gpu(comm):
    with with_facts(multiprocessors=6 if comm.rank else 100, identity="one for both"):
        assert (comm.all_gather(ones(100_000, torch.float32)) == 1).all()
    (launch,) = comm.internal.gpu._launches.values()
    return launch.channels * launch.lanes


def test_no_rank_launches_more_blocks_than_the_smallest_gpu_holds():
    assert ranks.run(2, on_a_small_gpu) == [3, 3]


def add(comm):
    assert array(comm.all_reduce(tensor([1.0 + comm.rank]))) == 3


def on_amd(comm):
    links = mock.patch("plait.gpu.executor.startup._describe", return_value=("AMD", [], None))
    with with_facts(vendor="amd"), links:
        return [text for text, _ in warnings_of(comm, add)], bool(comm.internal.gpu._kernels)


def test_amd_takes_the_host_path():
    for (text,), has_kernels in ranks.run(2, on_amd):
        assert "PLAIT_GPU=kernels takes the risk" in text and not has_kernels


def asks_for_kernels(comm):
    start_gpu(comm.internal)  # The interpreter needs the setting until here.
    object.__setattr__(comm.internal.settings, "gpu", "kernels")
    return on_amd(comm)


def test_amd_runs_kernels_if_asked():
    assert ranks.run(2, asks_for_kernels) == [([], True)] * 2


def with_old_triton(comm):
    with mock.patch.object(sys.modules["triton"], "__version__", "3.5.1"):
        return warnings_of(comm, add)


def test_an_old_triton_is_named():
    for ((text, _),) in ranks.run(2, with_old_triton):
        assert "kernels need Triton 3.6 or later, not 3.5.1" in text


def test_two_threads_first_calls_get_one_executor(no_launcher):
    both = threading.Barrier(2, timeout=30)
    # Each has by then found that there is no executor.
    meet = mock.patch.object(lifetime, "close_collected", both.wait)
    with plait.init(rank=0, size=1) as comm, meet, ThreadPoolExecutor(2) as pool:
        first, second = pool.map(start_gpu, [comm.internal] * 2)
        assert first is second is comm.internal.gpu
