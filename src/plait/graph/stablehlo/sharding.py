"""Drops what a module for one device says about sharding, which other compilers do not know."""

from typing import Any

from jaxlib.mlir import ir

from plait.graph.stablehlo.editing import SHARDINGS, Builder, Operation, attribute, replace, within
from plait.graph.stablehlo.groups import COLLECTIVES, listed_rows

_WRAPPERS = {"sdy.manual_computation", "sdy.named_computation"}
_PASSING = {
    *("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier", "sdy.data_flow_edge"),
    *("sdy.func_data_flow_edge", "sdy.all_slice", "sdy.replicated_to_unreduced"),
    "sdy.sharded_to_unreduced",
}
_PASSING_TARGETS = {
    *("Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape"),
    *("xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape", "xla.sdy.FuncResultSharding"),
}
_HINTS = "mhlo.frontend_attributes"


def drop_sharding(module: Operation) -> None:
    # Backwards, so that nothing is visited after the operation around it has gone.
    for op in reversed(within(module)):
        _drop_attributes(op)
        _drop_operation(op)
    _drop_attributes(module)
    left = within(module)
    names_mesh = (
        op.name.startswith("sdy.") or (op.name in COLLECTIVES and listed_rows(op) is None)
        for op in left
        if op.name != "sdy.mesh"
    )
    if not any(names_mesh):
        for op in within(module, "sdy.mesh"):
            op.erase()


def _drop_operation(op: Operation) -> None:
    name, build = op.name, Builder(op)
    if name in _WRAPPERS:
        block = op.regions[0].blocks[0]
        returned = block.operations[len(block.operations) - 1].operands
        if _types(block.arguments, returned) == _types(op.operands, op.results):
            replace(op, build.take_body(op, op.operands))
    elif name in _PASSING or (
        name == "stablehlo.custom_call"
        and attribute(op, "call_target_name").value in _PASSING_TARGETS
    ):
        if _types(op.operands) == _types(op.results):
            replace(op, op.operands)
    elif name == "sdy.sharding_group":
        op.erase()
    elif name == "sdy.constant":
        replace(op, [build.constant_like(op)])
    elif name in ("stablehlo.partition_id", "stablehlo.replica_id"):
        replace(op, [build.zeros(op.result.type)])


def _types(*lists: Any) -> list[ir.Type]:
    return [value.type for values in lists for value in values]


def _drop_attributes(op: Operation) -> None:
    holders = (_HINTS, "arg_attrs", "res_attrs")
    old = {name: attribute(op, name) for name in op.attributes if name in holders or _shards(name)}
    new = _without_sharding(old)
    for name in ("arg_attrs", "res_attrs"):
        if isinstance(each := old.get(name), ir.ArrayAttr) and op.name == "func.func":
            new[name] = ir.ArrayAttr.get([_cleaned(entries) for entries in each])
    for name, value in old.items():
        if name not in new:
            del op.attributes[name]
        elif new[name] != value:
            op.attributes[name] = new[name]


def _shards(name: str) -> bool:
    return name in SHARDINGS or name.startswith(("sdy.", "xla.sdy."))


def _cleaned(entries: Any) -> ir.DictAttr:
    return ir.DictAttr.get(_without_sharding({entry.name: entry.attr for entry in entries}))


def _without_sharding(attributes: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in attributes.items() if not _shards(name)}
    if isinstance(kept.get(_HINTS), ir.DictAttr):
        kept[_HINTS] = _cleaned(kept[_HINTS])
        if not len(kept[_HINTS]):
            del kept[_HINTS]
    return kept
