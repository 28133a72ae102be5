"""Runs several ranks' work at once on one device: on a GPU's streams, or in threads for rehearsal.

A *step* is a function that enqueues one rank's part of something, given the rank. `GpuStreams` is
the only part of the stages that a rehearsal does not run.
"""

import ctypes
import faulthandler
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.long.hardware.runner import SKIPPED
from tests.multiprocess.gpu.ranks import ON_GPU

MAX_RANKS = 8


class GpuStreams:
    """A stream for each rank, all fed by one thread.

    Until the last rank's kernel is enqueued, the others' spin. So no step may wait for the GPU, as
    allocating or the first use of a kernel can. A step that might is captured, when nothing runs.
    """

    is_gpu = True
    timeout = 5.0  # Seconds, after which the kernels are stopped.

    def __init__(self, number):
        from plait.gpu.hardware import Gpu

        torch.cuda.set_device(number)
        self.device, self._driver = Gpu(number), ctypes.CDLL("libcuda.so.1")
        facts = torch.cuda.get_device_properties(number)
        self.name, self.multiprocessors = facts.name, facts.multi_processor_count
        self.target, self.cache_bytes = f"sm_{facts.major}{facts.minor}", facts.L2_cache_size
        self.delay(0)  # It loads its kernel, and makes the context current.
        self._streams = [self._new_stream() for _ in range(MAX_RANKS)]
        self._gate_seconds = 0.001

    def _call(self, name, *arguments):
        if code := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {code}")

    def _new_stream(self):
        """Streams that share a hardware queue take turns, and PyTorch makes more than there are."""
        handle, non_blocking = ctypes.c_void_p(), 1
        self._call("cuStreamCreate", ctypes.byref(handle), non_blocking)
        return torch.cuda.ExternalStream(handle.value)

    def delay(self, seconds):
        """Keep the current stream busy. A GPU has about two billion cycles in a second."""
        torch.cuda._sleep(int(seconds * 2e9))

    def run(self, ranks, steps):
        """The ranks are fed in turns, so that a full queue waits only for enqueued work."""
        torch.cuda.synchronize()
        for step in steps:
            for rank in range(ranks):
                with torch.cuda.stream(self._streams[rank]):
                    step(rank)
        torch.cuda.synchronize()

    def capture(self, ranks, steps):
        """A graph for each rank."""
        torch.cuda.synchronize()
        graphs = [torch.cuda.CUDAGraph() for _ in range(ranks)]
        for rank, graph in enumerate(graphs):
            with torch.cuda.stream(stream := self._streams[rank]):
                graph.capture_begin(capture_error_mode="relaxed")
                try:
                    for step in steps:
                        step(rank)
                finally:
                    graph.capture_end()
            # Or else the first replay would upload it, while the earlier ranks' kernels spin.
            handles = graph.raw_cuda_graph_exec(), stream.cuda_stream
            self._call("cuGraphUpload", *map(ctypes.c_void_p, handles))
        return graphs

    def replay(self, graphs, lead_in=None):
        """The seconds until the last has ended, from when the step `lead_in` has on rank 0.

        A delay holds all streams until every graph is enqueued, so that the host is not timed.
        """
        start, *ends = (torch.cuda.Event(enable_timing=True) for _ in range(1 + len(graphs)))
        torch.cuda.synchronize()
        began = time.perf_counter()
        with torch.cuda.stream(self._streams[0]):
            self.delay(self._gate_seconds)
            if lead_in:
                lead_in(0)
            start.record()
        for graph, stream, end in zip(graphs, self._streams, ends, strict=False):
            with torch.cuda.stream(stream):
                start.wait()
                graph.replay()
                end.record()
        # The host is seldom three times as slow as the last time, and a median drops such a sample.
        self._gate_seconds = min(3 * (time.perf_counter() - began), 0.01)
        torch.cuda.synchronize()
        return max(map(start.elapsed_time, ends)) / 1000


class ThreadStreams:
    """The same on Triton's interpreter, where a launch returns only when its kernel has ended."""

    is_gpu = False
    timeout = 120.0
    name, target, cache_bytes = "Triton's interpreter", "sm_90", 1024
    multiprocessors = 8  # Few, since the interpreter runs a lane's blocks one after another.

    def __init__(self, number):
        from plait.gpu.interpreter import Interpreter

        torch.set_num_threads(1)
        self.device = Interpreter()

    def delay(self, seconds):
        time.sleep(seconds)

    def run(self, ranks, steps):
        with ThreadPoolExecutor(ranks) as pool:
            list(pool.map(lambda rank: [step(rank) for step in steps], range(ranks)))

    def capture(self, ranks, steps):
        return ranks, list(steps)

    def replay(self, graphs, lead_in=None):
        if lead_in:
            lead_in(0)
        start = time.perf_counter()
        self.run(*graphs)
        return time.perf_counter() - start


def require_device():
    """End the stage unless its kernels can run here."""
    faulthandler.register(signal.SIGTERM, chain=True)  # It shows where the time limit struck.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # Hardware queues. CUDA reads it at its start.
    if ON_GPU and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no GPU")
    if ON_GPU and torch.version.hip:
        skip("this stage needs one of NVIDIA's GPUs")


def skip(reason):
    print(reason)
    sys.exit(SKIPPED)


def open_streams(number=0):
    return (GpuStreams if ON_GPU else ThreadStreams)(number)


def describe(streams):
    import triton

    versions = f"PyTorch {torch.__version__}, Triton {triton.__version__}"
    return f"{streams.name} with {streams.multiprocessors} multiprocessors; {versions}"
