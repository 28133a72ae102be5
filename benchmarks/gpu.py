"""Plait's kernels beside NCCL, or RCCL: the GPU's time for a call in a replayed graph.

With a GPU for each rank, the ranks are processes. With fewer, they are threads that share the first
GPU, since processes would take turns on it. That needs NCCL 2.30, and no link is measured.
"""

import argparse
import ctypes
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import torch
import torch.distributed as dist

import plait
from plait.cli.sizes import parse_size, size_name

CALLS = 40  # In a graph.
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")
SIZES = "64,1K,8K,32K,128K,256K,512K,1M,4M,16M,64M"

# Capturing, or loading a kernel, may wait for the whole GPU. No other rank's may be spinning then.
_taking_turns = threading.Lock()


class Nccl:
    """Through its C interface, since `torch.distributed` has one rank in a process."""

    class Id(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_ubyte * 128),)

    def __init__(self, path, comm):
        self._library = ctypes.CDLL(path, os.RTLD_LOCAL | os.RTLD_DEEPBIND)
        self._comm, name, version = ctypes.c_void_p(), self.Id(), ctypes.c_int()
        self._call("GetVersion", ctypes.byref(version))
        self.version = (
            f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}"
        )
        if torch.cuda.device_count() < comm.size and version.value < 23000:
            raise RuntimeError(
                f"ranks that share a GPU need NCCL 2.30, not {self.version}: see --nccl"
            )
        if comm.rank == 0:
            self._call("GetUniqueId", ctypes.byref(name))
        comm.broadcast(np.frombuffer(name, np.uint8))
        self._call("CommInitRank", ctypes.byref(self._comm), comm.size, name, comm.rank)

    def _call(self, name, *arguments):
        if code := getattr(self._library, f"nccl{name}")(*arguments):
            raise RuntimeError(f"nccl{name} gave error {code}. NCCL_DEBUG=WARN says why")

    def run(self, collective, x, out):
        kind = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}[x.dtype]
        arrays = ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(out.data_ptr())
        count = ctypes.c_size_t(min(x.numel(), out.numel()))
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        name, summing = collective.title().replace("_", ""), [0] * ("reduce" in collective)
        self._call(name, *arrays, count, kind, *summing, self._comm, stream)


def in_turn(comm, step):
    comm.barrier()
    with _taking_turns:
        result = step()
        torch.cuda.current_stream().synchronize()
    comm.barrier()
    return result


def capture(call):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    for _ in range(CALLS):
        call()
    graph.capture_end()
    return graph


def replay_seconds(comm, graph):
    """The slowest rank's, for one call. The first replay brings the ranks into step."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    comm.barrier()
    for event in start, end:
        graph.replay()
        graph.replay()
        event.record()
    end.synchronize()
    return comm.all_reduce(start.elapsed_time(end) / 1000 / (2 * CALLS), "max")


def arrays_for(comm, collective, nbytes, dtype):
    """An input of small integers, whose sums are exact, and the result that it must give."""
    share = max(nbytes // dtype.itemsize // comm.size, 1)
    length = share if collective == "all_gather" else share * comm.size
    draw = torch.Generator("cuda").manual_seed(nbytes)
    inputs = torch.randint(-30, 30, (comm.size, length), generator=draw, device="cuda").to(dtype)
    expected = inputs.flatten() if collective == "all_gather" else inputs.sum(0)
    if collective == "reduce_scatter":
        expected = expected.chunk(comm.size)[comm.rank]
    return inputs[comm.rank].clone(), torch.empty_like(expected), expected


def measure(comm, calls, out, expected, rounds):
    """Each call's median seconds, interleaved."""
    graphs = {name: in_turn(comm, lambda call=call: capture(call)) for name, call in calls.items()}
    for name, graph in graphs.items():
        in_turn(comm, lambda: out.fill_(torch.nan))
        replay_seconds(comm, graph)
        if not in_turn(comm, lambda: torch.equal(out, expected)):
            raise RuntimeError(f"{name} gave a wrong result")
    times = [[replay_seconds(comm, graph) for graph in graphs.values()] for _ in range(rounds)]
    in_turn(comm, graphs.clear)
    return dict(zip(calls, map(statistics.median, zip(*times, strict=True)), strict=True))


def host_seconds(comm):
    """What enqueuing a short all-reduce costs the caller."""
    x = in_turn(comm, lambda: torch.zeros(16, device="cuda"))
    in_turn(comm, lambda: capture(lambda: comm.all_reduce(x)).reset())  # It loads the kernel.
    with _taking_turns:
        start = time.perf_counter()
        for _ in range(100):
            comm.all_reduce(x)
        seconds = (time.perf_counter() - start) / 100
    comm.synchronize()
    return seconds


def join(rank, ranks, path):
    torch.cuda.set_device(rank if torch.cuda.device_count() >= ranks else 0)
    torch.cuda.set_stream(torch.cuda.Stream())
    comm = plait.init(rank=rank, size=ranks, store=dist.FileStore(path, -1), timeout=60)
    # A first call maps the peers' memory. This one has no kernel, which would have to be loaded.
    warnings.filterwarnings("ignore", ".*no kernel has the avg of int64")
    comm.all_reduce(torch.tensor([1], device="cuda"), "avg")
    return comm


def rank_main(rank, ranks, path, options):
    comm = join(rank, ranks, path)
    comm.barrier()
    nccl = Nccl(options.nccl, comm)
    say = print if rank == 0 else lambda *_, **__: None
    gpus = ranks if torch.cuda.device_count() >= ranks else 1
    say(f"\n{ranks} ranks on {gpus} x {torch.cuda.get_device_name()}, NCCL {nccl.version}")
    say(f"Enqueuing a call takes Plait {host_seconds(comm) * 1e6:.1f} us of the host's time.")
    for collective in options.collectives:
        say(f"\n| {collective}, {options.dtype} | Plait, us | NCCL, us | Less latency |")
        say("| ---: | ---: | ---: | ---: |")
        for nbytes in map(parse_size, options.sizes.split(",")):
            arguments = comm, collective, nbytes, getattr(torch, options.dtype)
            x, out, expected = in_turn(comm, lambda given=arguments: arrays_for(*given))
            calls = {
                "Plait": lambda c=collective, x=x, out=out: getattr(comm, c)(x, out=out),
                "NCCL": lambda c=collective, x=x, out=out: nccl.run(c, x, out),
            }
            calls["NCCL"]()  # It connects on first use, with all ranks at once.
            ours, theirs = measure(comm, calls, out, expected, options.rounds).values()
            cells = f"{ours * 1e6:.1f} | {theirs * 1e6:.1f} | {1 - ours / theirs:.0%}"
            say(f"| {size_name(nbytes)} | {cells} |", flush=True)
    comm.barrier()
    comm.close()


def or_exit(main, *arguments):
    """A rank that only raised would leave the others waiting in NCCL."""
    try:
        main(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def run_job(main, ranks, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        jobs = [(rank, ranks, f"{folder}/store", *arguments) for rank in range(ranks)]
        if torch.cuda.device_count() >= ranks:
            pool = ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn"))
        else:
            pool = ThreadPoolExecutor(ranks)
        with pool:
            list(pool.map(or_exit, [main] * ranks, *zip(*jobs, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", help="default: all GPUs, or else 2 and 4")
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    parser.add_argument("--sizes", default=SIZES, help="of the larger array")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--rounds", type=int, default=9)
    library = "librccl.so" if torch.version.hip else "libnccl.so.2"
    parser.add_argument("--nccl", default=library, help="the library; default: PyTorch's")
    options = parser.parse_args()
    if not (gpus := torch.cuda.device_count()):
        sys.exit("PyTorch finds no GPU")
    counts = options.ranks or ([gpus] if gpus > 1 else [2, 4])
    os.environ.setdefault("NCCL_GRAPH_MIXING_SUPPORT", "0")  # It makes NCCL's graphs slower.
    if max(counts) > gpus:
        # Each stream needs a queue of its own, and all ranks' blocks must be resident together.
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
        os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
        os.environ.setdefault("NCCL_MAX_NCHANNELS", "32")
    for ranks in counts:
        run_job(rank_main, ranks, options)


if __name__ == "__main__":
    main()
