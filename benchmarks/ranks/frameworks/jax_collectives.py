"""Timed and checked collectives between processes, under `jax.jit` or `plait.jax.jit`."""

import os
import re
import sys
from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import plait.jax
from ranks.frameworks.jax_calls import timed
from testbed import jax_loopback

# Each collective, and a process's result in terms of all inputs: by process, share and element.
FORMS = {
    "psum": (lambda x: lax.psum(x, "i"), lambda blocks, _: blocks.sum(axis=0)),
    "all_gather": (lambda x: lax.all_gather(x, "i"), lambda blocks, _: blocks),
    "psum_scatter": (
        lambda x: lax.psum_scatter(x, "i", tiled=True),
        lambda blocks, rank: blocks[:, [rank]].sum(axis=0),
    ),
    "all_to_all": (
        lambda x: lax.all_to_all(x, "i", 0, 0, tiled=True),
        lambda blocks, rank: blocks[:, rank],
    ),
    "ppermute": (
        lambda x: lax.ppermute(x, "i", [(0, 1), (1, 0)]),
        lambda blocks, rank: blocks[1 - rank],
    ),
}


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
        self.jit = plait.jax.jit if library == "plait" else jax.jit
        self.rank, self.size = rank, size
        self.cases: dict[tuple[int, str], tuple[Callable, jax.Array, np.ndarray]] = {}

    def prepare(self, nbytes: int, form: str) -> tuple[Callable, jax.Array, np.ndarray]:
        """The function, its argument, and this process's part of its result."""
        collective, expect = FORMS[form]
        shape = self.size, self.size, max(1, nbytes // 4 // self.size)
        blocks = np.random.default_rng(0).integers(1000, size=shape).astype(np.float32)
        whole = blocks.reshape(self.size**2, -1)
        x = jax.make_array_from_callback(whole.shape, self.sharding, whole.__getitem__)
        specs = {"in_specs": P("i"), "out_specs": P() if form == "psum" else P("i")}
        function = self.jit(jax.shard_map(collective, mesh=self.sharding.mesh, **specs))
        return function, x, expect(blocks, self.rank)

    def burst(self, nbytes: int, form: str, calls: int, batches: int) -> list[tuple[int, int]]:
        """`nbytes` is the length of each process's input."""
        if (nbytes, form) not in self.cases:
            self.cases[nbytes, form] = self.prepare(nbytes, form)
        (function, x, expected), spans = self.cases[nbytes, form], []
        for _ in range(batches):
            timed(function, x, max(1, calls // 10))  # It is the barrier too.
            span, y = timed(function, x, calls)
            spans.append(span)
        if not np.array_equal(y.addressable_data(0), expected):
            raise AssertionError(f"wrong result of {form} on {nbytes} bytes")
        return spans

    def close(self) -> None:
        jax.distributed.shutdown()
