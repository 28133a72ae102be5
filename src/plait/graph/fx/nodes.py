"""What a node calls and what it yields, whichever tracer wrote it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from plait.graph.fx._compat import OpOverload, OpOverloadPacket, schema


def overload(target: object) -> OpOverload | None:
    """Dynamo records packets where the other tracers record overloads."""
    if isinstance(target, OpOverloadPacket):
        target = getattr(target, "default", None)
    return target if isinstance(target, OpOverload) else None


def named_arguments(node: Node, operation: OpOverload) -> dict[str, Any]:
    names = (argument.name for argument in schema(operation).arguments)
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def traced(value: object) -> Any:
    """What an argument was during tracing, or `None` where the tracer did not record it."""
    if isinstance(value, Node):
        return value.meta.get("val", value.meta.get("example_value"))
    return value


def tensor(node: Node) -> torch.Tensor | None:
    value = traced(node)
    return value if isinstance(value, torch.Tensor) else None


def surely_equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """For every value of the dynamic sizes, and without adding a guard on any."""
    return len(left) == len(right) and all(
        a is not None and b is not None and statically_known_true(a == b)
        for a, b in zip(left, right, strict=True)
    )


def has_fresh_strides(value: torch.Tensor) -> bool:
    """Stricter than `is_contiguous`, which overlooks the strides of axes of length one."""
    if value.layout != torch.strided:
        return False
    step: Any = 1
    for length, stride in zip(reversed(value.shape), reversed(value.stride()), strict=True):
        if not statically_known_true(stride == step):
            return False
        step = step * torch.sym_max(length, 1)  # type: ignore[no-untyped-call]
    return True
