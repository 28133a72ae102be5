"""Decides whether a collective yields its operand. Whatever is not known counts against it.

A call that PyTorch would refuse is kept too, so that a program fails on one rank as on many.
"""

import operator
from collections.abc import Mapping

import torch
from torch.fx import Node

from plait.graph.fx._compat import FUNCTIONAL_MODULE
from plait.graph.fx.calls import FUNCTIONAL, KINDS, Call, is_in_flight
from plait.graph.fx.nodes import has_fresh_strides, surely_equal, tensor, traced

_ORDERED = ("product", "min", "max")
_BITWISE = ("band", "bor", "bxor")


def reason_to_keep(call: Call, sizes: Mapping[str, int]) -> str | None:
    if reason := _about_form(call) or _about_group(call, sizes):
        return reason
    for operand in call.operands:
        if is_in_flight(operand):
            return "its operand is the result of another collective, not yet waited for"
        value = tensor(operand)
        if reason := _about_reduction(call, value) or _about_shape(call, value):
            return reason
    return None


def _about_form(call: Call) -> str | None:
    if call.namespace == "c10d":
        return (
            "it is not a functional collective, and its group is an opaque object; "
            f"use {FUNCTIONAL_MODULE}, or avoid the call in a group of one"
        )
    if call.namespace not in FUNCTIONAL:
        return f"the operators of {call.namespace} are not examined"
    if call.name not in KINDS:
        return "it is not known to yield its operand in a group of one"
    if call.wrapped and "_out_size" not in call.arguments:
        return "a higher-order operator makes the call"
    if "inputs" in call.arguments and (
        isinstance(call.operands, Node)
        or any(user.target is not operator.getitem for user in call.node.users)
        or any(not isinstance(user.args[1], int) for user in call.node.users)
    ):
        return "its tensors are handled as a list, not one by one"
    return None


def _about_group(call: Call, sizes: Mapping[str, int]) -> str | None:
    name = call.arguments["group_name"]
    if not isinstance(name, str):
        return "its group is not given by name"
    if name not in sizes:
        return f"no process group {name!r} exists here, so its size is unknown"
    if sizes[name] != 1:
        return f"group {name!r} has {sizes[name]} ranks"
    if call.arguments.get("group_size", 1) != 1:
        return f"it was traced for a group of {call.arguments['group_size']} ranks"
    if call.arguments.get("src", 0) != 0:
        return f"its root, {call.arguments['src']}, is not in group {name!r}"
    return None


def _about_reduction(call: Call, value: torch.Tensor | None) -> str | None:
    reduction = call.arguments.get("reduce_op", "sum")
    if reduction == "sum":
        return None
    if reduction not in ("avg", *_ORDERED, *_BITWISE):
        return f"the reduction {reduction!r} is not known to leave one operand as it is"
    if value is None:
        return "the graph does not record its operand's type"
    inexact = value.is_floating_point() or value.is_complex()
    if reduction == "avg":
        defined = inexact
    else:
        defined = not inexact if reduction in _BITWISE else not value.is_complex()
    return None if defined else f"not every backend defines {reduction!r} for {value.dtype}"


def _about_shape(call: Call, value: torch.Tensor | None) -> str | None:
    kind, arguments = KINDS[call.name], call.arguments
    if value is not None and value.layout != torch.strided:
        return "its operand is not a dense tensor"
    if kind in ("all_reduce", "broadcast"):
        return None
    if value is None:
        return "the graph does not record its operand's shape"
    if value.dim() == 0:
        return "its operand has no axis to split or join along"
    if kind == "all_to_all":
        for splits in (arguments["input_split_sizes"], arguments["output_split_sizes"]):
            if isinstance(splits, Node) or not surely_equal(
                [*map(traced, splits)], value.shape[:1]
            ):
                return "its splits are not known to be all of its operand's rows"
    if call.name.endswith("_out"):
        out = tensor(call.node if call.wrapped else arguments["out"])
        if out is None or out.dtype != value.dtype or not surely_equal(out.shape, value.shape):
            return "its out= is not known to have its operand's shape and type"
        if call.wrapped and not has_fresh_strides(out):
            return "its out= is not contiguous"
    return None
