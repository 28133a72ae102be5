"""Data-parallel training of a perceptron in JAX, with the gradients summed on Plait.

    python examples/jax_data_parallel.py             # one process: the collectives disappear
    plait run -n 2 examples/jax_data_parallel.py

Each process has its own part of every batch. The code is ordinary `shard_map`, and the only line
that names Plait is `plait.jax.jit`. The exit status is 1 if the weights end too far from those of
one process that trains on whole batches.
"""

import argparse
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import plait.jax

INPUTS, HIDDEN, RATE = 16, 128, 0.02
BOUND = 1e-4


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def batch(step, rows):
    x = normal([0, step], rows, INPUTS)
    return x, np.sin(x[:, 0]) + x[:, 1] * x[:, 2]


def loss(weights, x, y):
    return jnp.mean((jax.nn.gelu(x @ weights["up"]) @ weights["down"] - y) ** 2)


def step_for(loss):
    def step(weights, x, y):
        value, gradients = jax.value_and_grad(loss)(weights, x, y)
        return jax.tree.map(lambda w, g: w - RATE * g, weights, gradients), value

    return step


def train(step, steps, rows, place):
    """Gives the last weights and every loss."""
    weights = {"up": normal(1, INPUTS, HIDDEN) / INPUTS**0.5, "down": normal(2, HIDDEN) / HIDDEN}
    losses = []
    for number in range(steps):
        weights, value = step(weights, *map(place, batch(number, rows)))
        losses.append(float(value))
    return jax.device_get(weights), losses


def parse():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rows", type=int, default=128, help="of a batch, on each device")
    options = parser.parse_args()
    if min(options.steps, options.rows) < 1:
        parser.error("give at least 1 for --steps and --rows")
    return options


def main():
    options = parse()
    jax.config.update("jax_platforms", "cpu")
    if (size := int(os.getenv("WORLD_SIZE", "1"))) > 1:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        rank = int(os.environ["RANK"])
        jax.distributed.initialize(address, size, rank, coordinator_bind_address=address)
    mesh = Mesh(np.array(jax.devices()), ("data",))
    rows = options.rows * mesh.size

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P())
    def mean_loss(weights, x, y):
        # Differentiation adds the sums of the gradients, as the weights are on every device.
        return jax.lax.pmean(loss(weights, x, y), "data")

    def own_part(whole):
        sharding = NamedSharding(mesh, P("data"))
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

    step = plait.jax.jit(step_for(mean_loss))
    weights, losses = train(step, options.steps, rows, own_part)
    if jax.process_index() != 0:
        return 0

    print(step.lower(weights, *map(own_part, batch(0, rows))).report)
    expected, _ = train(jax.jit(step_for(loss)), options.steps, rows, jnp.asarray)
    error = max(np.abs(weights[name] - expected[name]).max() for name in weights)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}; weights within {error:.1e} of one process's")
    return 0 if error <= BOUND else 1


if __name__ == "__main__":
    sys.exit(main())
