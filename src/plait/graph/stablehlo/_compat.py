"""JAX's private names, as far as the passes need them to rewrite a `jax.export.Exported`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.export

_MODULE_FIELD = 30  # Where a table's list of fields has `mlir_module_serialized`.


def with_vjp(
    exported: jax.export.Exported, make_vjp: Callable[[], jax.export.Exported]
) -> jax.export.Exported:
    """A copy that calls `make_vjp` when its derivative is wanted."""
    return dataclasses.replace(exported, _get_vjp=lambda _: make_vjp())


def export_reader() -> Callable[[bytes], Any]:
    """What gives the FlatBuffers table of a serialised export."""
    # Only here, since it needs FlatBuffers, which JAX itself does not install.
    from jax._src.export.serialization_generated import Exported

    return Exported.GetRootAs


def module_field_position(table: Any) -> int:
    """In the serialised bytes, that of the field which leads to the table's module."""
    return int(table._tab.Pos + table._tab.Offset(_MODULE_FIELD))
