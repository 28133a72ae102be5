"""Training steps written for many devices, and run on one. Only for a process of their own."""

import re
import subprocess
import sys
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import plait.jax
from tests.frameworks.stablehlo.stablehlo_text import collectives_in

BATCH, LENGTH, WIDTH, HEAD, WORDS = 2, 8, 16, 8, 12
# Split over "data" as in FSDP, and over "model" as in Megatron-LM.
WEIGHTS = {
    "embed": ((WORDS, WIDTH), P()),
    "gain": ((WIDTH,), P()),
    "qkv": ((WIDTH, 3 * WIDTH), P("data", "model")),
    "out": ((WIDTH, WIDTH), P("model", None)),
    "up": ((WIDTH, 2 * WIDTH), P("data", "model")),
    "down": ((2 * WIDTH, WIDTH), P("model", None)),
    "head": ((WIDTH, WORDS), P(None, "model")),
}


def _gathered(x, name, axis):
    return lax.all_gather(x, name, axis=axis, tiled=True)


def _normal(x, gain):
    return gain * x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def _attention(x, qkv):
    """Causal, with the keys and values passed around a ring."""
    q, k, v = jnp.split((x @ qkv).reshape(*x.shape[:2], -1, 3 * HEAD), 3, -1)
    count, me, length = lax.axis_size("ring"), lax.axis_index("ring"), x.shape[1]
    places, ring = jnp.arange(length), [(each, (each + 1) % count) for each in range(count)]
    total = mass = 0
    for turn in range(count):
        k, v = lax.ppermute((k, v), "ring", ring)
        seen = (me - turn - 1) % count * length + places <= me * length + places[:, None]
        weight = jnp.exp(jnp.einsum("bqhd,bkhd->bhqk", q, k) / HEAD**0.5) * seen
        total += jnp.einsum("bhqk,bkhd->bhqd", weight, v)
        mass += weight.sum(-1, keepdims=True)
    return (total / mass).swapaxes(1, 2).reshape(*x.shape[:2], -1)


def _loss(w, words, labels):
    x = jax.nn.one_hot(words, WORDS) @ w["embed"]
    heads = _attention(_normal(x, w["gain"]), _gathered(w["qkv"], "data", 0))
    x += lax.psum(heads @ w["out"], "model")
    hidden = jax.nn.gelu(_normal(x, w["gain"]) @ _gathered(w["up"], "data", 0))
    part = lax.psum_scatter(hidden @ w["down"], "model", scatter_dimension=1, tiled=True)
    logits = (x + _gathered(part, "model", 1)) @ w["head"]
    logits -= lax.pmax(lax.stop_gradient(logits).max(-1, keepdims=True), "model")
    mine = jax.nn.one_hot(labels - lax.axis_index("model") * logits.shape[-1], logits.shape[-1])
    mass, right = lax.psum((jnp.exp(logits).sum(-1), (logits * mine).sum(-1)), "model")
    return lax.pmean(jnp.mean(jnp.log(mass) - right), ("data", "ring"))


def transformer():
    mesh = Mesh(np.array(jax.devices()).reshape(1, 1, 1), ("data", "ring", "model"))
    specs, batch = {name: spec for name, (_, spec) in WEIGHTS.items()}, P("data", "ring")
    loss = jax.shard_map(_loss, mesh=mesh, in_specs=(specs, batch, batch), out_specs=P())
    random = np.random.default_rng(0)
    weights = {
        name: random.normal(0, 0.3, shape).astype("f") for name, (shape, _) in WEIGHTS.items()
    }
    words, labels = random.integers(0, WORDS, (2, BATCH, LENGTH), np.int32)
    return jax.value_and_grad(loss), (weights, words, labels)


def pmap():
    def step(w, x):
        loss, slope = jax.value_and_grad(lambda w: jnp.tanh(x @ w).var())(w)
        share = lax.psum_scatter(slope, "i", tiled=True) * (1 + lax.axis_index("i"))
        back = lax.ppermute(share, "i", [(0, 0)])
        return lax.pmean(loss, "i"), w - _gathered(back, "i", 0)

    random = np.random.default_rng(0)
    return jax.pmap(step, "i"), tuple(random.normal(0, 0.5, (2, 1, 4, 4)).astype("f"))


def _compiled_collectives(compiled):
    kinds = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
    return Counter(re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text()))


def _flat(results):
    return [np.asarray(each) for each in jax.tree.leaves(results)]


def _in_iree(text, args):
    """The results, or IREE's complaint."""
    from iree import compiler, runtime

    try:
        program = compiler.compile_str(
            text,
            target_backends=["llvm-cpu"],
            input_type="stablehlo",
            extra_args=["--iree-llvmcpu-target-cpu=generic"],
        )
        loaded = runtime.load_vm_flatbuffer(program, driver="local-sync")
        return [each.to_host().copy() for each in loaded.main(*jax.tree.leaves(args))]
    except (compiler.CompilerToolError, RuntimeError) as error:
        return str(error)


def compiled(name):
    """With JAX alone and with Plait: the collectives of the executable, and its results."""
    step, args = globals()[name]()
    programs = (jit(step).lower(*args).compile() for jit in (jax.jit, plait.jax.jit))
    return [(_compiled_collectives(each), _flat(each(*args))) for each in programs]


def exported(name):
    """As exported and after `plait optimize`: the collectives, and what IREE makes of it."""
    step, args = globals()[name]()
    export = jax.export.export(jax.jit(step))(*args)
    command = [sys.executable, "-m", "plait", "optimize", "-"]
    lean = subprocess.check_output(command, input=export.serialize(), timeout=120)
    texts = export.mlir_module(), lean.decode()
    return [(collectives_in(text), _in_iree(text, args)) for text in texts]


def everything(names, with_iree):
    return {name: (compiled(name), with_iree and exported(name)) for name in names}
