"""From text or bytecode to a module. Whatever cannot be read is a ValueError with its line."""

from contextlib import suppress
from typing import Any

from jax.extend.lowering import upstream_dialects
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

from plait._util.text import printable
from plait.graph.stablehlo.editing import within
from plait.graph.stablehlo.sites import source_line

_LONGEST_MESSAGE = 400


def new_context(knows_shardy: bool = True) -> ir.Context:
    context = ir.Context()
    context.append_dialect_registry(upstream_dialects)
    context.load_all_available_dialects()
    stablehlo.register_dialect(context)
    chlo.register_dialect(context)
    mhlo.register_mhlo_dialect(context)
    if knows_shardy:
        sdy.register_dialect(context)
    # Nothing in jaxlib loads the dialect of quantized types by name, but reading an artifact does.
    empty = stablehlo.serialize_portable_artifact_str("module {}", stablehlo.get_current_version())
    stablehlo.deserialize_portable_artifact(context, empty)
    context.allow_unregistered_dialects = True  # Such operations pass through, in generic form.
    context.enable_multithreading(False)
    return context


def parse(data: str | bytes, source: str) -> ir.Module:
    try:
        return ir.Module.parse(data, new_context())
    except ir.MLIRError as error:
        # StableHLO's own tools write meshes in a form that Shardy refuses.
        with suppress(ir.MLIRError):
            module = ir.Module.parse(data, new_context(knows_shardy=False))
            shardys = [op for op in within(module.operation) if op.name.startswith("sdy.")]
            if shardys and all("stablehlo.mesh" in op.attributes for op in shardys):
                return module
        raise ValueError(_complaint(error, source)) from None


def is_versioned(module: ir.Module) -> bool:
    """Portable artifacts are in the dialect VHLO, where no pass would find anything."""
    return any(op.name.startswith("vhlo.") for op in within(module.operation))


def unversioned(data: str | bytes, source: str) -> ir.Module:
    context, messages = new_context(), list[str]()

    def note(diagnostic: Any) -> bool:
        messages.append(diagnostic.message)
        return True

    listening: Any = context.attach_diagnostic_handler(note)
    with listening:
        try:
            return stablehlo.deserialize_portable_artifact(context, data)
        except ValueError as error:
            raise ValueError(f"{source}: {_brief([*messages, str(error)][0])}") from None


def _complaint(error: ir.MLIRError, source: str) -> str:
    if not error.error_diagnostics:
        return f"{source}: {_brief(error.message)}"
    first = error.error_diagnostics[0]
    if place := source_line(ir.Location.from_attr(first.location.attr, first.location.context)):
        source += f", {place}"
    return f"{source}: {_brief(first.message)}"


def _brief(message: str) -> str:
    text = printable(" ".join(message.split()))
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}..."
