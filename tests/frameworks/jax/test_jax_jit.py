"""`plait.jax.jit` in one process, where it must behave as `jax.jit` does."""

import dataclasses
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import plait.jax
from tests.frameworks.jax import jax_jobs
from tests.frameworks.jax.jax_jobs import as_under_jax, assert_same, mapped, mesh_of, spread

pytestmark = pytest.mark.slow

X = np.arange(8, dtype=np.float32)


def total(x):
    """Has a collective that joins no two devices."""
    return mapped(lambda x: lax.psum(x, "i"), mesh_of([0]))(x)


def all_reduces(function, *arguments):
    return function.lower(*arguments).compile().as_text().count(" all-reduce(")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: jax.Array
    power: int = dataclasses.field(metadata={"static": True})


def pytrees():
    def f(tree, *rest, scale, nothing=None):
        layer = tree["layer"]
        return {"y": [total(layer.weight) ** layer.power * scale, rest], "none": nothing}

    ours, theirs = plait.jax.jit(f), jax.jit(f)
    for power, rest in [(2, ()), (3, ()), (3, (1, X, (2.5, True)))]:
        arguments = {"layer": Layer(X, power)}, *rest
        assert_same(ours(*arguments, scale=2), theirs(*arguments, scale=2))
    assert plait.jax.jit(lambda: None)() is None
    key = jax.random.key(1)
    assert_same(plait.jax.jit(jax.random.uniform)(key), jax.random.uniform(key))


def static_arguments():
    def f(x, power, /, mode="add", *, shift=0):
        return total(x) ** power + shift if mode == "add" else total(x) ** power - shift

    for options in [
        {"static_argnums": (1, 2)},
        {"static_argnames": "mode"},
        {"static_argnums": 2},
        {"static_argnums": 2, "static_argnames": ["mode", "shift"]},
    ]:
        ours, theirs = plait.jax.jit(f, **options), jax.jit(f, **options)
        for power, mode in [(2, "add"), (3, "add"), (3, "take")]:
            assert_same(ours(X, power, mode, shift=1), theirs(X, power, mode, shift=1))
            assert_same(ours(X, power, mode=mode, shift=2), theirs(X, power, mode=mode, shift=2))
    last = plait.jax.jit(lambda x, n: x[:n], static_argnums=iter([-1]))
    assert [len(last(X, n)) for n in (2, 5, 2)] == [2, 5, 2]
    kind = plait.jax.jit(lambda value: jnp.asarray(value), static_argnums=0)
    assert [kind(each).dtype for each in (1, 1.0, True)] == [np.int32, np.float32, np.bool_]


def bad_arguments():
    for jit in (jax.jit, plait.jax.jit):
        with pytest.raises(ValueError, match="Non-hashable static arguments"):
            jit(lambda x, n: x, static_argnums=1)(X, [1])
        with pytest.raises(TypeError, match="was passed to the function at path label"):
            jit(lambda x, label: x)(X, "text")
        with pytest.raises(TypeError, match="static_argnumz"):
            jit(total, static_argnumz=0)
        with pytest.raises(TypeError, match="callable"):
            jit(3)


def retracing():
    def traces_under(jit):
        traces = []
        f = jit(lambda x: traces.append(jax.typeof(x)) or x * 2)
        arguments = [X, X + 1, jnp.asarray(X), X[:4], X.astype(np.int32), 1.0, np.float32(1), 2.0]
        results = [f(each) for each in arguments]
        with jax.enable_x64():
            results.append(f(X.astype(np.float64)))
        f.clear_cache()
        return traces, [*results, f(X)]

    (ours, results), (theirs, expected) = traces_under(plait.jax.jit), traces_under(jax.jit)
    assert ours == theirs
    assert_same(results, expected)


def donation():
    for options in ({"donate_argnums": 1}, {"donate_argnames": "state"}):
        f = plait.jax.jit(lambda n, state, x: total(state) + n * x, static_argnums=0, **options)
        state, x = jnp.ones(8) + 0, jnp.asarray(X)
        np.testing.assert_array_equal(f(3, state, x), 1 + 3 * X)
        assert state.is_deleted()
        assert not x.is_deleted()


def repeated_calls():
    """Only the first of a kind passes through Python."""

    def f(unused, key, x, *, z, a):
        return jax.random.fold_in(key, 1), {"b": total(x) - z, "a": x * a}

    ours, theirs = plait.jax.jit(f), jax.jit(f)
    for n in range(3):
        arguments, named = (X, jax.random.key(n), X + n), {"z": n, "a": 2 * X}
        (key, tree), (right_key, right) = ours(*arguments, **named), theirs(*arguments, **named)
        assert key == right_key
        assert_same(tree, right)
    assert ours.__call__._cache_size() == 1


def decorators_and_methods():
    class Model:
        shift = 5

        @plait.jax.jit(static_argnums=0)
        def apply(self, x):
            """Adds the shift."""
            return total(x) + self.shift

    np.testing.assert_array_equal(Model().apply(X), X + 5)
    assert (Model.apply.__name__, Model.apply.__doc__) == ("apply", "Adds the shift.")
    assert Model.apply.eval_shape(Model(), X).shape == (8,)


def leaves_jax_alone():
    """JAX shares a function's module and executable between all its wrappers."""
    theirs = jax.jit(total)
    theirs(X)
    assert all_reduces(plait.jax.jit(total), X) == 0
    assert "all_reduce" in theirs.lower(X).as_text()
    assert all_reduces(theirs, X) == all_reduces(jax.jit(total), X) == 1
    traced = plait.jax.jit(total).trace(X)
    assert traced.lower().findings == traced.lower().findings != ()
    assert traced.lower().report.endswith("\n1 removed")
    np.testing.assert_array_equal(traced.lower().compile()(X), X)


def transformations_within():
    loss = lambda x: jnp.sum(total(x**2))  # noqa: E731
    for function, x in [
        (jax.value_and_grad(loss), X),
        (jax.vmap(jax.grad(loss)), X.reshape(2, 4)),
        (jax.grad(jax.checkpoint(loss)), X),
        (jax.jit(loss), X),
        (jax.pmap(lambda x: lax.pmean(x, "i"), "i", devices=jax.devices()[:1]), X[None]),
    ]:
        assert {each.outcome for each in as_under_jax(function, x)} == {"removed"}
        assert all_reduces(plait.jax.jit(function), x) == 0
    inner = plait.jax.jit(loss)
    assert all_reduces(plait.jax.jit(jax.value_and_grad(inner)), X) == 0  # And with no warning.


def transformations_around():
    def loss(x):
        return jnp.sum(total(x**2))

    for around, x in [(jax.grad, X), (jax.vmap, X.reshape(2, 4)), (jax.jit, X)]:
        with pytest.warns(UserWarning, match="jit of loss is inside another transformation"):
            assert_same(around(plait.jax.jit(loss))(x), around(loss)(x))
    seen = []
    with jax.disable_jit():
        plait.jax.jit(lambda x: seen.append(float(x)))(jnp.float32(3))
    assert seen == [3]


def exports():
    exported = jax.export.export(plait.jax.jit(total))(X)
    assert "all_reduce" not in exported.mlir_module()
    np.testing.assert_array_equal(jax.export.deserialize(exported.serialize()).call(X), X)


def effects():
    seen = []

    @plait.jax.jit
    def f(x, cell):
        jax.debug.callback(lambda x: seen.append(float(x)), x[1], ordered=True)
        cell[...] += x

    cell = jax.new_ref(jnp.zeros(8))
    for step in range(3):
        f(X * step, cell)
    jax.effects_barrier()
    assert seen == [0, 1, 2]
    np.testing.assert_array_equal(cell[...], 3 * X)


def debugging_nans():
    f = plait.jax.jit(lambda x: jnp.log(total(x)))
    assert np.isnan(f(-X)[1])
    with jax.debug_nans(True):
        for _ in range(2):  # Before and after a call that works, which later ones take after.
            with pytest.raises(FloatingPointError, match="encountered in log"):
                f(-X)
            f(X)


def layouts():
    f, x = plait.jax.jit(lambda x: x[0] + 1), X.reshape(2, 4)
    place = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    for order in [(0, 1), (1, 0)] * 2:
        assert f(jax.device_put(x, Format(Layout(order), place))).tolist() == [1, 2, 3, 4]


def test_is_called_as_jax_jit_is():
    checks = [pytrees, static_arguments, bad_arguments, retracing, donation, decorators_and_methods]
    jax_jobs.run(1, *checks, repeated_calls, effects, debugging_nans, layouts)


def test_composes_with_transformations():
    jax_jobs.run(1, leaves_jax_alone, transformations_within, transformations_around, exports)


def follows_its_arguments():
    f, devices = plait.jax.jit(lambda x: x + 1), jax.devices()
    for device in devices[:2]:
        assert f(jax.device_put(X, device)).devices() == {device}
    with jax.default_device(devices[2]):
        assert f(X).devices() == {devices[2]}
    assert f(X).devices() == {devices[0]}
    for mesh in (mesh_of(), mesh_of([3, 2, 1, 0])):
        x = spread(X, mesh)
        assert f(x).sharding == x.sharding
        assert_same(f(x), x + 1)
    rows, whole = (NamedSharding(mesh_of(), spec) for spec in (P("i"), P()))
    gathered = plait.jax.jit(lambda x: x + 1, in_shardings=rows, out_shardings=whole)(X)
    assert gathered.sharding == whole
    np.testing.assert_array_equal(gathered, X + 1)


def follows_the_current_mesh():
    """A program that was specialised for an axis of one must not serve a longer one."""
    body = partial(lax.psum, axis_name="a")
    rows = P(("a", "b"))

    def function(x):
        return jax.shard_map(body, in_specs=rows, out_specs=rows, check_vma=False)(x)

    ours, theirs = plait.jax.jit(function), jax.jit(function)
    for mesh in [
        mesh_of(a=1, b=4),
        mesh_of(a=4, b=1),
        mesh_of(a=2, b=2),
        mesh_of([2, 0, 3, 1], a=2, b=2),
        mesh_of(a=1, b=4),
    ]:
        with jax.set_mesh(mesh):
            assert_same(ours(X), theirs(X))
            assert ours(X).sharding == theirs(X).sharding


def keeps_what_joins_local_devices():
    mesh = mesh_of(a=1, b=4)
    function = mapped(lambda x: lax.psum(lax.psum(x, "a") + 1, "b"), mesh)
    with warnings.catch_warnings(action="error"):
        findings = as_under_jax(function, spread(X, mesh))
    assert [each.outcome for each in findings] == ["removed", "kept"]


def test_on_several_devices():
    checks = [follows_its_arguments, follows_the_current_mesh, keeps_what_joins_local_devices]
    jax_jobs.run(1, *checks, devices=4)
