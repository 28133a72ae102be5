"""All that Plait needs of JAX and cannot get from its public interface."""

from collections.abc import Callable, Hashable
from typing import Any

from jax._src import config, core, distributed

# The settings and the mesh that a trace depends on.
trace_context: Callable[[], Hashable] = config.trace_context
outside_transformations: Callable[[], bool] = core.trace_state_clean


def is_jit_disabled() -> bool:
    return bool(config.disable_jit.value)


def devices_of(lowered: Any) -> list[Any]:
    """In the order in which the module numbers them. Empty where the mesh is only abstract."""
    return list(lowered._lowering._device_list or ())


def is_for_export(lowering_options: dict[str, Any]) -> bool:
    return bool(getattr(lowering_options.get("_private_parameters"), "for_export", False))


def coordinator() -> tuple[Any, str]:
    """The client and the address of the service that `jax.distributed.initialize` has joined."""
    state = distributed.global_state
    return state.client, state.coordinator_address or ""
