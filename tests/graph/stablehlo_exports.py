"""Makes and calls artifacts of `jax.export`. Only for a process of its own."""

import jax
import numpy as np
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from .stablehlo_text import collectives_in


def make():
    """By the number of devices, each with its derivative."""
    return {count: bytes(_export(count).serialize(vjp_order=1)) for count in (1, 2)}


def _export(count):
    mesh = AbstractMesh((count,), ("a",))

    @jax.shard_map(mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    def squares(x):
        return jax.lax.all_gather(x * x, "a", tiled=True)

    whole = jax.ShapeDtypeStruct((4,), "float32", sharding=jax.NamedSharding(mesh, P("a")))
    return jax.export.export(jax.jit(squares))(whole)


def call(artifact):
    """The collectives of the function and of its derivative, and the values of both."""
    export = jax.export.deserialize(bytearray(artifact))
    left = [collectives_in(each.mlir_module()) for each in (export, export.vjp())]
    x = np.arange(4, dtype="float32")
    return left, export.call(x).tolist(), jax.grad(lambda x: export.call(x).sum())(x).tolist()
