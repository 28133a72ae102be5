"""JAX's collectives between processes on Plait's engine, against the same on JAX's own."""

import random
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import plait.jax
from tests.frameworks.jax import jax_jobs
from tests.frameworks.jax.jax_jobs import (
    as_under_jax,
    assert_on_plait,
    assert_same,
    local,
    mapped,
    mesh_of,
    small_numbers,
    spread,
)
from tests.support import job

pytestmark = pytest.mark.slow


def every_collective(x, axis, groups=None):
    """For blocks of three axes, each a multiple of the group's size."""
    on = {"axis_name": axis, "axis_index_groups": groups}
    results = [reduce(x, **on) for reduce in (lax.psum, lax.pmax, lax.pmin)]
    results.append(lax.psum(x[0, 0, 0], **on)[None])
    for along in range(3):
        results += [
            lax.all_gather(x, axis=along, tiled=True, **on),
            lax.all_gather(x, axis=along, **on),
            lax.psum_scatter(x, scatter_dimension=along, tiled=True, **on),
            *(
                lax.all_to_all(x, split_axis=along, concat_axis=to, tiled=True, **on)
                for to in (0, 2)
            ),
        ]
    return results


def distinct_blocks(mesh, ranks):
    shape = (mesh.size * ranks, 2 * ranks, 3 * ranks)
    return spread(np.random.default_rng(0).integers(-999, 999, shape, np.int32), mesh)


def collectives():
    mesh = mesh_of()
    function = mapped(lambda x: every_collective(x, "i"), mesh)
    x = distinct_blocks(mesh, mesh.size)
    assert_on_plait(function, x)
    assert "replica_groups" not in plait.jax.jit(function).lower(x).compile().as_text()


def permutations():
    mesh = mesh_of()
    size = mesh.size
    ring = [(each, (each + 1) % size) for each in range(size)]
    patterns = [
        ring,
        ring[:-1],
        [(size - 1, 0)],
        [(0, 0), *ring[1:-1], (size - 1, 1)],
    ]
    function = mapped(lambda x: [lax.ppermute(x, "i", pairs) for pairs in patterns], mesh)
    assert_on_plait(function, distinct_blocks(mesh, 1))


def types():
    """Against NumPy, as Gloo lacks some."""
    mesh, names = mesh_of(), ["float16", "bfloat16", "float32", "float64", "complex64"]
    names += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    names += ["complex128", "float8_e4m3fn", "float8_e5m2"]
    wholes = [small_numbers((2, 37), jnp.dtype(name), seed) for seed, name in enumerate(names)]
    wholes = [x * (1 + 2j) if np.iscomplexobj(x) else x for x in wholes]
    flags = small_numbers((2, 37)) > 1

    def body(xs, flags):
        gathered = [lax.all_gather(x, "i", tiled=True) for x in [*xs, flags]]
        return lax.psum(xs, "i"), lax.pmax(flags, "i"), lax.pmin(flags, "i"), gathered

    with jax.enable_x64():
        function = plait.jax.jit(mapped(body, mesh, P()))
        arguments = jax.tree.map(lambda x: spread(x, mesh), (wholes, flags))
        assert "left to JAX" not in function.lower(*arguments).report
        results = local(function(*arguments))
    sums = [x[:1] + x[1:] for x in wholes]
    expected = [*sums, flags[:1] | flags[1:], flags[:1] & flags[1:], *wholes, flags]
    for ours, right in zip(results, expected, strict=True):
        np.testing.assert_array_equal(ours, right, strict=True)


def sizes():
    mesh = mesh_of()
    function = plait.jax.jit(mapped(lambda x: lax.psum(x, "i"), mesh), donate_argnums=0)
    for count in (0, 1, 1000, 3_000_001):
        whole = small_numbers((2, count), np.float32)
        (result,) = local(function(spread(whole.copy(), mesh)))
        np.testing.assert_array_equal(result[0], whole.sum(axis=0))


def gradients():
    mesh = mesh_of()

    def loss(w, x):
        y = lax.all_gather(x * w, "i", tiled=True)
        return lax.psum(jnp.sum(y[1:] * y[:-1]), "i")

    function = jax.shard_map(loss, mesh=mesh, in_specs=(P(), P("i")), out_specs=P())
    w = small_numbers(5, np.float32, 1)
    x = spread(small_numbers((mesh.size * 3, 5), np.float32), mesh)
    assert_on_plait(jax.value_and_grad(function, (0, 1)), w, x)


def gradients_of_integers():
    mesh = mesh_of()
    total = mapped(lambda w, n: lax.psum(w * n, "i"), mesh)
    pair = [spread(np.array([3, 4], dtype), mesh) for dtype in (np.float32, np.int32)]
    slopes = plait.jax.jit(jax.grad(lambda pair: total(*pair).sum(), allow_int=True))(pair)
    assert local(slopes[0]) == [6 + 2 * jax.process_index()]
    assert slopes[1].dtype == jax.dtypes.float0


def an_all_reduce_that_is_sliced():
    mesh = mesh_of()

    def body(x):
        return lax.dynamic_slice_in_dim(lax.psum(x, "i"), 2 * lax.axis_index("i"), 2, axis=1)

    findings = assert_on_plait(mapped(body, mesh), distinct_blocks(mesh, mesh.size))
    assert [each.outcome for each in findings] == ["rewritten"]


def loops_and_branches():
    mesh = mesh_of()
    called = jax.jit(lambda x: lax.psum(x, "i") % 101)

    def body(x):
        def goes_on(carry):
            return lax.pmax(carry[0], "i") < 5

        def step(carry):
            count, x = carry
            branches = [called, lambda x: x + 1, lambda x: lax.pmax(called(x) - x, "i")]
            return count + 1, lax.switch(lax.pmin(count, "i") % 3, branches, x)

        _, y = lax.while_loop(goes_on, step, (lax.axis_index("i"), x))
        return y, lax.scan(lambda y, row: (called(y + row), lax.pmin(row, "i")), x[0], x)

    x = distinct_blocks(mesh, 2)
    assert_on_plait(mapped(body, mesh), x)
    outside = mapped(called, mesh)
    assert_on_plait(lambda x: lax.fori_loop(0, 3, lambda n, x: outside(x + n), x), x)
    assert_on_plait(lambda x, flag: lax.cond(flag, outside, jnp.negative, x), x, True)


def collectives_that_feed_each_other():
    def body(x):
        x = lax.all_gather(lax.psum(lax.pmax(x, "i"), "i"), "i", tiled=True)
        return lax.psum(lax.fori_loop(0, 2, lambda _, x: lax.psum(x, "i"), x), "i")

    once = mapped(body, mesh_of())
    assert_on_plait(lambda x: once(once(x)), distinct_blocks(mesh_of(), 1))


def independent_collectives():
    """All have one shape, so a wrong pairing would be silent. Each rank is slow at other ones."""
    mesh, count = mesh_of(), 8

    def delayed(x, number):
        rounds = (lax.axis_index("i") + number) % 2 * 20
        return lax.fori_loop(0, rounds, lambda _, x: jnp.sort(x)[::-1], x)

    def one(x, number):
        if number % 3 == 0:
            return lax.fori_loop(0, 2, lambda _, y: lax.psum(x, "i"), x)
        return lax.psum(x, "i")

    def function(x):
        return [mapped(lambda x, n=n: one(delayed(x + n, n), n), mesh)(x) for n in range(count)]

    ours, x = plait.jax.jit(function), spread(np.zeros(mesh.size * 2000, np.int32), mesh)
    for _ in range(20):
        assert [set(each) for each in local(ours(x))] == [{n * mesh.size} for n in range(count)]


def beside_those_of_xla():
    """A sum over a sharded axis is a collective that XLA inserts, and runs on Gloo."""
    mesh = mesh_of()
    explicit = mapped(lambda x: lax.psum(x, "i"), mesh)

    def function(x):
        return explicit(x), jnp.sum(x * 2), explicit(x - jnp.max(x))

    x = distinct_blocks(mesh, 2)
    assert_on_plait(function, x)
    ours, expected = plait.jax.jit(function), jax.block_until_ready(jax.jit(function)(x))
    assert " all-reduce(" in ours.lower(x).compile().as_text()
    delays = random.Random(jax.process_index())
    for _ in range(15):
        time.sleep(delays.choice([0, 0, 0.03]))  # Long enough for a peer's wait to give way.
        assert_same(ours(x), expected)


def pmap():
    """Each process gives and gets its own rows. Under `jax.jit` it would sum only those."""

    def step(w, batch, power, *, shift):
        loss, slope = jax.value_and_grad(lambda w: jnp.sum((batch["x"] * w) ** power))(w)
        return {"w": w - lax.pmean(slope, "i")}, lax.psum(loss + shift, "i")

    theirs = jax.pmap(step, "i", in_axes=(None, 0, None), static_broadcasted_argnums=2)
    ours = plait.jax.jit(theirs, static_argnums=2)
    batch = {"x": np.full((1, 3), jax.process_index() + 1, np.float32)}
    w, shift = np.float32(2), np.zeros(1, np.float32)
    for power, total in [(2, 60), (1, 18), (2, 60)]:
        results = ours(w, batch, power, shift=shift)
        assert results[1].tolist() == [total]
        assert_same(results, theirs(w, batch, power, shift=shift))
    assert ours.eval_shape(w, batch, 2, shift=shift)[1].shape == (1,)
    findings = ours.lower(w, batch, 2, shift=shift).findings
    assert [each.reason.endswith("runs on Plait") for each in findings] == [True, True]
    with pytest.raises(ValueError, match="cannot take keep_unused"):
        plait.jax.jit(theirs, keep_unused=True)(w, batch, 2, shift=shift)


def pmap_within_a_function():
    total = jax.pmap(lambda x: lax.psum(x, "i"), "i")
    for function in (lambda x: total(x), jax.grad(lambda x: total(x**2).sum())):
        x = np.full((1, 3), jax.process_index() + 1.0)
        with pytest.warns(UserWarning, match="only the devices of this process"):
            assert_same(plait.jax.jit(function)(x), jax.jit(function)(x))


def compiling_alone():
    """One process may look at a program by itself, and must not wait for the others."""
    mesh = mesh_of([1, 0])
    function = plait.jax.jit(mapped(lambda x: lax.psum(x, "i"), mesh))
    x = spread(np.array([3, 4]), mesh)
    if jax.process_index() == 0:
        function.lower(x).compile()
    assert local(function(x)) == [7]


def test_two_processes():
    checks = [collectives, permutations, types, sizes, gradients, an_all_reduce_that_is_sliced]
    jax_jobs.run(2, *checks, gradients_of_integers, compiling_alone)


def test_pmap():
    jax_jobs.run(2, pmap, pmap_within_a_function)


def test_every_process_keeps_one_order():
    checks = [loops_and_branches, collectives_that_feed_each_other, independent_collectives]
    jax_jobs.run(2, *checks, beside_those_of_xla)


def groups():
    """The order of a group decides where each block goes, and need not be that of the processes."""
    mesh = mesh_of([2, 0, 3, 1], a=2, b=2)

    def body(x):
        crossed = lax.ppermute(x, "a", [(0, 1), (1, 0)])
        return every_collective(x, "b"), every_collective(crossed, "a")

    assert_on_plait(mapped(body, mesh), distinct_blocks(mesh, 2))
    mesh = mesh_of()
    function = mapped(lambda x: every_collective(x, "i", [[3, 0], [1, 2]]), mesh)
    assert_on_plait(function, distinct_blocks(mesh, 2))


def an_axis_of_one():
    mesh = mesh_of(a=1, b=4)
    function = mapped(lambda x: lax.psum(lax.psum(x, "a") + 1, "b"), mesh)
    findings = assert_on_plait(function, distinct_blocks(mesh, 1))
    assert [each.outcome for each in findings] == ["removed", "kept"]


def assert_left_to_jax(function, x, reason):
    (finding,) = as_under_jax(function, x)
    assert finding.reason.endswith(f"left to JAX because {reason}")


def an_automatic_axis():
    mesh = mesh_of(a=2, b=2)
    function = jax.shard_map(
        lambda x: lax.psum(x, "a"), mesh=mesh, in_specs=P("a"), out_specs=P(), axis_names={"a"}
    )
    x = jax.device_put(small_numbers((4, 4)), NamedSharding(mesh, P("a", "b")))
    assert_left_to_jax(function, x, "not all axes of the mesh are manual there")


def test_four_processes_on_two_hosts():
    jax_jobs.run(4, permutations, groups, an_axis_of_one, an_automatic_axis, env=job.two_hosts)


def several_devices_each():
    mesh = mesh_of()
    function = mapped(lambda x: lax.psum(x, "i"), mesh)
    reason = "a process has more than one of the program's devices"
    assert_left_to_jax(function, distinct_blocks(mesh, 1), reason)
    mesh = mesh_of([1, 2])
    assert_on_plait(mapped(lambda x: lax.psum(x, "i"), mesh), distinct_blocks(mesh, 1))


def test_processes_with_two_devices():
    jax_jobs.run(2, several_devices_each, devices=2)
