"""Jobs of JAX processes. JAX's backend, with its threads, never starts in the tests' process."""

import os

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import plait.jax
from testbed import jax_loopback
from tests.support import job


def run(size, *checks, devices=1, **options):
    """Call each of `checks` in turn in every process, and give each process's last result."""
    all_end = not options.get("may_die")
    arguments = size, devices, checks, all_end
    return job.run(
        size, _process, *arguments, init=False, deadline=180, preload=("plait.jax",), **options
    )


def _process(rank, size, devices, checks, all_end):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    if size > 1:
        jax_loopback.initialize(
            rank, size, os.environ.pop("MASTER_PORT"), os.environ["MASTER_ADDR"]
        )
    results = [check() for check in checks]
    if all_end:
        jax.distributed.shutdown()  # A barrier. JAX aborts a process that outlives the first.
    return results[-1]


def mesh_of(order=None, **sizes):
    """Of all devices, or of those in `order`. Without `sizes` it has the one axis "i"."""
    devices = np.array(jax.devices())[slice(None) if order is None else list(order)]
    return Mesh(devices.reshape(*sizes.values() or [-1]), tuple(sizes) or ("i",))


def mapped(body, mesh, out=None):
    """Every argument, and by default every result, is split along its first axis."""
    rows = P(mesh.axis_names)
    out = rows if out is None else out
    return jax.shard_map(body, mesh=mesh, in_specs=rows, out_specs=out, check_vma=False)


def spread(whole, mesh):
    sharding = NamedSharding(mesh, P(mesh.axis_names))
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)


def small_numbers(shape, dtype=np.int32, seed=0):
    """Their sums are exact in every type but the 8-bit floats."""
    return np.random.default_rng(seed).integers(0, 4, shape).astype(dtype)


def local(tree):
    """This process's shards of every array."""
    leaves = jax.tree.leaves(tree)
    return [np.asarray(shard.data) for leaf in leaves for shard in leaf.addressable_shards]


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for one, other in zip(local(ours), local(theirs), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def as_under_jax(function, *arguments):
    """Check `plait.jax.jit` against `jax.jit`, and give the findings."""
    ours = plait.jax.jit(function)
    expected = jax.block_until_ready(jax.jit(function)(*arguments))
    for _ in range(2):
        assert_same(ours(*arguments), expected)
    return ours.lower(*arguments).findings


def assert_on_plait(function, *arguments):
    findings = as_under_jax(function, *arguments)
    staying = [each for each in findings if each.outcome != "removed"]
    assert staying, findings
    assert all(each.reason.endswith("runs on Plait") for each in staying), findings
    assert "channel_handle" not in plait.jax.jit(function).lower(*arguments).as_text()
    return findings
