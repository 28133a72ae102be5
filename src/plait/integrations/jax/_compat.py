"""All that Plait needs of JAX and cannot get from its public interface."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jax._src import api_util, config, core, distributed, jaxpr_util, pjit, pmap, tree_util
from jax._src.interpreters import pxla
from jaxlib import _jax

outside_transformations: Callable[[], bool] = core.trace_state_clean

# What a program raises under `jax.debug_nans`, and what runs a function op by op to find the place.
NotFinite = api_util.InternalFloatingPointError
locate_not_finite: Callable[..., Any] = api_util.maybe_recursive_nan_check


def context() -> Hashable:
    """The settings and the mesh that a program depends on."""
    levels = config.optimization_level.value, config.memory_fitting_level.value
    return config.trace_context(), config.device_context.value, levels


def is_jit_disabled() -> bool:
    return bool(config.disable_jit.value)


def dispatcher(
    fun: Callable[..., Any],
    positions: Sequence[int],
    names: Sequence[str],
    on_miss: Callable[..., tuple[Any, Any]],
) -> Any:
    """The C++ that `jax.jit` is called through, with a cache of its own.

    `on_miss` gives the results of a call, and a `shortcut` for later ones of its kind or None.
    """
    made: Any = _jax.pjit(
        getattr(fun, "__name__", "function"),
        fun,
        lambda *args, **kwargs: (*on_miss(*args, **kwargs), False),
        positions,
        names,
        pxla.JitGlobalCppCacheKeys(),
        tree_util.dispatch_registry,
        pxla.cc_shard_arg,
    )
    made._fun = fun  # For `locate_not_finite`.
    return made


def clear_dispatcher(dispatcher: Any) -> None:
    dispatcher._clear_cache()


def shortcut(jaxpr: Any, compiled: Any, arguments: Sequence[Any], results: Any) -> Any:
    """Lets a dispatcher run `compiled` by itself. None for a program that needs Python."""
    params = compiled._params
    if params.is_high or params.const_args or len(jaxpr.in_avals) != len(arguments):
        return None
    leaves, tree = tree_util.tree_flatten(results)
    return pjit._get_fastpath_data(
        params.executable, tree, arguments, leaves, jaxpr.effects, (), None, ()
    )


def layout_of(leaf: Any) -> Hashable:
    """What `leaf.format` has of it, for a sixth of the cost."""
    return getattr(leaf, "_pjrt_layout", None)


def contents_of_refs(compiled: Any, arguments: Any) -> list[Any]:
    """The arrays in the references that a program takes or closes over."""
    mutation = compiled._params.executable._mut
    if mutation is None:
        return []
    refs = [*tree_util.tree_leaves(arguments), *mutation.in_mut]
    parts = tree_util.tree_leaves([ref._refs for ref in refs if isinstance(ref, core.Ref)])
    return [part._buf for part in parts]


class GlobalCall(NamedTuple):
    """A call of a `pmap` as one on arrays that span the processes."""

    function: Callable[..., Any]
    options: dict[str, Any]
    arguments: Sequence[Any]
    to_local: Callable[[Any], Any]


def is_pmap(fun: object) -> bool:
    code = getattr(fun, "__code__", None)
    return (
        code is not None
        and code.co_qualname == "pmap.<locals>.wrapped"
        and (code.co_filename == pmap.__file__)
    )


def global_call(fun: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> GlobalCall:
    cell = fun.__closure__[fun.__code__.co_freevars.index("infer_params")]
    made, _, arguments, *_ = cell.cell_contents(*args, **kwargs)
    options = {
        "in_shardings": tuple(made.in_global_shardings),
        "out_shardings": made.out_global_shardings,
        "donate_argnums": made.donate_argnums,
    }
    localize: Any = pmap.global_array_to_host_local_array
    return GlobalCall(made.pmapped, options, arguments, lambda out: localize(out, made, True))


def has_local_pmap(jaxpr: Any) -> bool:
    """In a job of several processes, a `pmap` that is traced begins with this conversion."""
    equations = jaxpr_util.all_eqns(jaxpr.jaxpr, revisit_inner_jaxprs=False)
    return any(each.primitive.name == "host_local_array_to_global_array" for _, each in equations)


def devices_of(lowered: Any) -> list[Any]:
    """In the order in which the module numbers them. Empty where the mesh is only abstract."""
    return list(lowered._lowering._device_list or ())


def is_for_export(lowering_options: dict[str, Any]) -> bool:
    return bool(getattr(lowering_options.get("_private_parameters"), "for_export", False))


def coordinator() -> tuple[Any, str]:
    """The client and the address of the service that `jax.distributed.initialize` has joined."""
    state = distributed.global_state
    return state.client, state.coordinator_address or ""
