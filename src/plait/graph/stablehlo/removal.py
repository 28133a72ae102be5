"""Replaces a collective that joins no two processes with what the specification says it yields."""

from itertools import chain
from typing import Any, Literal

from jaxlib.mlir import ir

from plait.graph.stablehlo.devices import Devices
from plait.graph.stablehlo.editing import Builder, Operation, attribute, is_static, replace, users
from plait.graph.stablehlo.groups import (
    ALL_TO_ALL,
    BROADCAST,
    COLLECTIVES,
    PERMUTE,
    Ids,
    count_named,
    ids_of,
    listed_rows,
    mesh_groups,
)
from plait.graph.stablehlo.sites import Site

# What the collective yields, or None to keep it; and why.
Ruling = tuple[Literal["operand", "zeros"] | None, str]

_ALONE: Ruling = ("operand", "each group has one member")


def remove_if_alone(site: Site, devices: Devices) -> None:
    op = site.op
    assert op is not None
    yields, site.reason = _rule(op, devices)
    if not yields:
        return
    if reason := _fallback_reason(op, yields == "zeros"):
        site.reason += f", but {reason}"
        return
    start = op.parent if _is_asynchronous(op) else None
    build = Builder(op)
    if yields == "zeros":
        values = [build.zeros(result.type) for result in op.results]
    else:
        pairs = zip(op.operands, op.results, strict=True)
        values = [build.convert(operand, result.type) for operand, result in pairs]
    replace(op, values)
    if start:
        _make_synchronous(start)
    site.op, site.outcome = None, "removed"


def _rule(op: Operation, devices: Devices) -> Ruling:
    if op.name.startswith("sdy.") and devices.total == 1:
        return _ALONE
    if op.name not in COLLECTIVES:
        if op.name.endswith(".custom_call"):
            return None, "it copies between offsets even on one device"
        return None, "it is not one of StableHLO's operations"
    if op.name == PERMUTE:
        return _rule_on_pairs(op, devices)
    if op.name == ALL_TO_ALL and (parts := attribute(op, "split_count").value) != 1:
        return None, f"it joins {parts} devices"
    return _rule_on_groups(op, devices)


def _rule_on_pairs(op: Operation, devices: Devices) -> Ruling:
    pairs = listed_rows(op)
    if pairs == []:
        return "zeros", "it has no pairs, so every device gets zeros"
    if pairs is None or any(pair != pair[:1] * 2 for pair in pairs):
        return None, "it sends from one device to another"
    if doubt := _leaves_out(count_named(source for source, _ in pairs), op, devices):
        return None, doubt
    return "operand", "each device sends to itself"


def _rule_on_groups(op: Operation, devices: Devices) -> Ruling:
    ids, rows = ids_of(op), listed_rows(op)
    count = devices.count(ids)
    if rows:
        size, named = max(map(len, rows)), count_named(chain(*rows))
    elif rows is None:
        if not (sizes := mesh_groups(op)):
            return None, "its groups are in a form, or on a mesh, that cannot be resolved"
        size, named = sizes
    elif op.name == BROADCAST:
        return None, "it has no groups, which means everyone to XLA and no one to the specification"
    elif count:
        size = named = count  # No groups stand for one of everyone.
    else:
        return None, _unknown("it joins everyone")

    if ids is Ids.WHOLE_REPLICAS:
        # Groups name every replica, so they give the partitions where only the total is known.
        partitions = devices.partitions
        if not partitions and named and devices.total and devices.total % named == 0:
            partitions = devices.total // named
        if size == 1 and not partitions:
            return None, _unknown("it joins all partitions")
        size *= partitions or 1
    if size > 1:
        return None, f"it joins {size} devices"
    if op.name == BROADCAST:
        doubt = _leaves_out(named, op, devices)
        return (None, doubt) if doubt else _ALONE
    # The specification has these groups name everyone, so they may stand in for an unknown count.
    if not named or count not in (None, named):
        return None, "its groups do not name each device once, as they must"
    return _ALONE


def _leaves_out(named: int | None, op: Operation, devices: Devices) -> str | None:
    """For the two collectives that give zeros to whoever they do not name."""
    count = devices.count(ids_of(op))
    if named and named == (count or devices.total):
        return None
    doubt = "a device that it does not name gets zeros"
    return doubt if count or devices.total else _unknown(doubt)


def _unknown(doubt: str) -> str:
    return f"{doubt}, and the module does not say how many there are"


def _fallback_reason(op: Operation, needs_zeros: bool) -> str | None:
    if _is_asynchronous(op) and not _ends_plainly(op):
        return "its asynchronous result is passed on"
    for operand, result in zip(op.operands, op.results, strict=True):
        if needs_zeros and not (is_static(result) and _is_plain(result.type)):
            return f"there is no constant zero of {result.type}"
        if not needs_zeros and not _converts(operand.type, result.type):
            return f"it turns {operand.type} into {result.type}"
    return None


def _is_plain(kind: Any) -> bool:
    """Not quantized, and with a zero among its values."""
    element = kind.element_type
    is_number = isinstance(element, ir.IntegerType | ir.FloatType | ir.ComplexType)
    return is_number and not isinstance(element, ir.Float8E8M0FNUType)


def _converts(source: Any, target: Any) -> bool:
    if source == target:
        return True
    if not all(
        isinstance(kind, ir.RankedTensorType) and _is_plain(kind) for kind in (source, target)
    ):
        return False
    lengths = zip(source.shape, target.shape, strict=True)
    return all(a == b or min(a, b) < 0 for a, b in lengths)  # An unknown length is negative.


def _is_asynchronous(op: Operation) -> bool:
    return op.parent is not None and op.parent.name == "stablehlo.async_start"


def _ends_plainly(op: Operation) -> bool:
    assert op.parent is not None
    ends = [user for future in op.parent.results for user in users(future)]
    return all(end.name == "stablehlo.async_done" for end in ends)


def _make_synchronous(start: Operation) -> None:
    takes_arguments = len(start.regions[0].blocks[0].arguments) > 0
    values = Builder(start).take_body(start, start.operands if takes_arguments else [])
    for end in users(start.result):
        replace(end, values)
    start.erase()
