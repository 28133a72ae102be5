"""Makes and calls artifacts of `jax.export`. Only for a process of its own."""

from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from plait.graph.stablehlo.artifacts import Artifact
from tests.frameworks.stablehlo.stablehlo_text import collectives_in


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


class State(NamedTuple):
    weights: object


def _register():
    jax.export.register_namedtuple_serialization(State, serialized_name="tests.State")


def make_with_a_class():
    _register()
    function = jax.jit(lambda state: State(_export(1).call(state.weights)))
    return bytes(jax.export.export(function)(State(np.ones(4, "float32"))).serialize())


def call_with_a_class(artifact):
    _register()
    export = jax.export.deserialize(bytearray(artifact))
    result = export.call(State(np.arange(4, dtype="float32")))
    return collectives_in(export.mlir_module()), result.weights.tolist()


def lengthen(artifact):
    """The modules as JAX reads them, after the first has outgrown its place."""
    changed = Artifact(artifact, "")
    changed.replace(0, longer := changed.exports[0][0] + b"more")
    export = jax.export.deserialize(changed.data)
    found = [each.mlir_module_serialized for each in (export, export.vjp())]
    return found, [longer, changed.exports[1][0]]


def call(artifact):
    """The collectives of the function and of its derivative, and the values of both."""
    export = jax.export.deserialize(bytearray(artifact))
    left = [collectives_in(each.mlir_module()) for each in (export, export.vjp())]
    x = np.arange(4, dtype="float32")
    return left, export.call(x).tolist(), jax.grad(lambda x: export.call(x).sum())(x).tolist()
