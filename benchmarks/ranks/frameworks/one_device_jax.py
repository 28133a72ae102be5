"""A chain of collectives on one device, with and without Plait, and the chain without them."""

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import plait.jax
from ranks.frameworks.jax_calls import timed

COLLECTIVES = [
    lambda x: lax.psum(x, "i"),
    lambda x: lax.all_gather(x, "i", tiled=True),
    lambda x: lax.psum_scatter(x, "i", tiled=True),
    lambda x: lax.ppermute(x, "i", [(0, 0)]),
]
REPEATS = 8


def chain(x: jax.Array, steps: list) -> jax.Array:
    for number, step in enumerate(steps * REPEATS):
        x = step(abs(x) * 0.75 - number / 32)
    return x


class Rank:
    """A form is "plait", "jax", or "none" for the code without collectives or `shard_map`."""

    def __init__(self, rank: int, size: int) -> None:
        mesh = Mesh(np.array(jax.devices("cpu")[:1]), ("i",))
        self.sharding = NamedSharding(mesh, P("i"))
        specs = {"mesh": mesh, "in_specs": P("i"), "out_specs": P("i"), "check_vma": False}
        mapped = jax.shard_map(lambda x: chain(x, COLLECTIVES), **specs)
        self.functions = {
            "plait": plait.jax.jit(mapped),
            "jax": jax.jit(mapped),
            "none": jax.jit(self._plain),
        }
        self.cases: dict[int, tuple[jax.Array, np.ndarray]] = {}

    @staticmethod
    def _plain(x: jax.Array) -> jax.Array:
        return chain(x, [lambda x: x] * len(COLLECTIVES))

    def burst(self, nbytes: int, form: str, calls: int, batches: int) -> list[tuple[int, int]]:
        if nbytes not in self.cases:
            x = np.random.default_rng(0).standard_normal(nbytes // 4, np.float32)
            self.cases[nbytes] = jax.device_put(x, self.sharding), self._plain(x)
        (x, expected), function, spans = self.cases[nbytes], self.functions[form], []
        for _ in range(batches):
            timed(function, x, max(1, calls // 10))
            span, y = timed(function, x, calls)
            spans.append(span)
        np.testing.assert_allclose(y, expected, atol=1e-5)
        return spans

    def close(self) -> None:
        pass
