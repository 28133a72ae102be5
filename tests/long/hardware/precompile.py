"""Fills Triton's disk cache on all cores, so that loading a kernel compiles nothing."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

from plait.gpu.compiling import compile_variant
from plait.gpu.variants import variant_of


def _compile(variant, target):
    compile_variant(variant, target)  # Its result cannot be sent back, and need not be.


def precompile(streams, calls):
    """`calls` are cases, each with its candidate. A rehearsal needs no kernel, and compiles one."""
    start, kinds = time.monotonic(), {}
    for case, candidate in calls:
        kinds.setdefault(candidate, set()).add((case.arithmetic, case.lengths))
    variants = {
        variant_of(plan, *kind)
        for candidate, own in kinds.items()
        for plan in map(candidate.plan, range(candidate.topology.ranks))
        for kind in own
    }
    variants = sorted(variants, key=str)[: None if streams.is_gpu else 1]
    cores = len(os.sched_getaffinity(0))
    # This process has started CUDA, which a fork does not survive.
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, variants, [streams.target] * len(variants)))
    print(f"kernels for {streams.target}: {len(variants)} ({time.monotonic() - start:.1f} s)")
