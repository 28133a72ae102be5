"""Timed and checked `lax.psum` between processes, under `jax.jit` or `plait.jax.jit`."""

import os
import re
import sys

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import plait.jax
from ranks.frameworks.jax_calls import timed
from testbed import jax_loopback


class Rank:
    """With `cores` as "both" it is not pinned, which leaves room for JAX's and Gloo's threads."""

    def __init__(self, rank: int, size: int, library: str, cores: str) -> None:
        if cores == "both":
            allowed = {int(core) for core in re.split("[,+]", sys.argv[2])}
            for thread in os.listdir("/proc/self/task"):
                os.sched_setaffinity(int(thread), allowed)
        jax.config.update("jax_platforms", "cpu")
        jax_loopback.initialize(rank, size, os.environ["MASTER_PORT"])
        mesh = Mesh(np.array(jax.devices()), ("i",))
        self.sharding = NamedSharding(mesh, P("i"))
        psum = jax.shard_map(lambda x: lax.psum(x, "i"), mesh=mesh, in_specs=P("i"), out_specs=P())
        self.function = (plait.jax.jit if library == "plait" else jax.jit)(psum)
        self.size = size
        self.cases: dict[int, tuple[jax.Array, np.ndarray]] = {}

    def burst(self, nbytes: int, form: str, calls: int, batches: int) -> list[tuple[int, int]]:
        if nbytes not in self.cases:
            rng = np.random.default_rng(0)
            whole = rng.integers(1000, size=(self.size, nbytes // 4)).astype(np.float32)
            x = jax.make_array_from_callback(whole.shape, self.sharding, whole.__getitem__)
            self.cases[nbytes] = x, whole.sum(axis=0, keepdims=True)
        (x, expected), spans = self.cases[nbytes], []
        for _ in range(batches):
            timed(self.function, x, max(1, calls // 10))  # It is the barrier too.
            span, y = timed(self.function, x, calls)
            spans.append(span)
        if not np.array_equal(y, expected):
            raise AssertionError(f"wrong sum of {nbytes} bytes")
        return spans

    def close(self) -> None:
        jax.distributed.shutdown()
