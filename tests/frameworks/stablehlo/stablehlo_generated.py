"""Seeded functions under `shard_map`, with and without Plait. Only for a process of their own."""

import math
import random
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import plait
import plait.jax

ROWS = 4
LINEAR = ["psum", "gather", "scatter", "all_to_all", "permute", "own slice", "same slice"]


def _collective(dice, sizes, kinds):
    axes = tuple(dice.sample(sorted(sizes), dice.randint(1, len(sizes))))
    count = size = math.prod(sizes[axis] for axis in axes)
    kind, axis, options = dice.choice(kinds), dice.randrange(2), {}
    ids = dice.sample(range(count), count)
    places = list(range(count))
    if dice.random() < 0.4:
        size = dice.choice([each for each in (1, 2, 4) if each <= count])
        options["axis_index_groups"] = [ids[at : at + size] for at in range(0, count, size)]
        places = [ids.index(each) % size for each in range(count)]
    targets = ids if dice.random() < 0.5 else range(count)
    pairs = list(enumerate(targets))[dice.random() < 0.3 :]
    is_looked_up = dice.random() < 0.3 or options
    if dice.random() < 0.3:
        places = [size - 1 - place for place in places]

    def widened(part):
        return jnp.concatenate([part * (1 + each) for each in range(size)], axis)

    def step(x):
        if kind in ("psum", "pmax", "pmin"):
            return getattr(lax, kind)(x, axes, **options)
        if kind == "gather":
            return sum(
                each * (1 + at) for at, each in enumerate(lax.all_gather(x, axes, **options))
            )
        if kind == "scatter":
            return widened(lax.psum_scatter(x, axes, scatter_dimension=axis, tiled=True, **options))
        if kind == "all_to_all":
            return lax.all_to_all(x, axes, axis, axis, tiled=True, **options)
        if kind == "permute":
            return lax.ppermute(x, axes, pairs)
        place = lax.axis_index(axes) if kind == "own slice" else 0
        if is_looked_up:
            place = jnp.array(places)[place]
        total, length = 2 * lax.psum(x, axes, **options) - x, ROWS // size
        return widened(lax.dynamic_slice_in_dim(total, place * length, length, axis))

    return step


def _chain(dice, sizes, kinds, count, depth):
    steps = [
        _nested(dice, sizes, kinds, depth - 1)
        if depth and dice.random() < 0.3
        else _collective(dice, sizes, kinds)
        for _ in range(count)
    ]

    def chain(x):
        for step in steps:
            x = step(x) + 3 * x.T  # Both count, so that no later step can hide a wrong one.
        return x

    return chain


def _nested(dice, sizes, kinds, depth):
    first, second = (_chain(dice, sizes, kinds, 1, depth) for _ in range(2))
    name = tuple(sizes)
    return dice.choice(
        [
            jax.jit(first),
            jax.checkpoint(first),
            partial(lax.fori_loop, 0, 2, lambda _, x: first(x)),
            lambda x: lax.cond(lax.psum(x[0, 0], name) > 0, first, second, x),
        ]
    )


def _function(shape, seed):
    """Every third is the gradient of a function of floats, and the others are on integers."""
    dice, names = random.Random(f"{shape} {seed}"), ("a", "b")[: len(shape)]
    devices = dice.sample(jax.devices(), math.prod(shape))
    mesh, is_gradient = Mesh(np.reshape(devices, shape), names), seed % 3 == 2
    kinds = LINEAR + ["own slice"] * 3 + ["pmax", "pmin"] * (not is_gradient)
    chain = _chain(dice, dict(mesh.shape), kinds, 3 if is_gradient else 5, 2)
    f = jax.shard_map(chain, mesh=mesh, in_specs=P(names), out_specs=P(names), check_vma=False)
    x = np.random.default_rng(seed).integers(-99, 99, (ROWS * len(devices), ROWS), np.int32)
    if is_gradient:
        f, x = jax.grad(lambda x, f=f: (f(x) ** 2).sum()), x.astype("f") / 7
    return f, jax.device_put(x, NamedSharding(mesh, P(names)))


def run(shapes, seeds):
    """For each: the outcomes, JAX's result, and those of `plait.jax.jit` and of an export."""
    runs = {}
    for shape in shapes:
        for seed in seeds:
            f, x = _function(shape, seed)
            lowered = plait.jax.jit(f).lower(x)
            export = plait.optimize(jax.export.export(jax.jit(f))(x)).graph
            results = [np.asarray(each(x)) for each in (jax.jit(f), lowered.compile(), export.call)]
            runs[shape, seed] = Counter(each.outcome for each in lowered.findings), *results
    return runs
