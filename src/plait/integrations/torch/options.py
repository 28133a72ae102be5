"""The options of a call on a process group, in any of the forms that PyTorch's overloads take."""

from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from torch.distributed import ReduceOp

from plait.integrations.torch import _compat
from plait.integrations.torch.operations import Operator, ScaledSum, operator_name

_OPTIONS = _compat.option_types()
_ZERO = timedelta(0)

# By number, which is the hash of a ReduceOp. Going through its `op` takes three times as long.
OPERATORS = {
    op.value: operator_name(name)
    for name, op in ReduceOp.RedOpType.__members__.items()
    if name != "PREMUL_SUM"
}


def read_options(rest: tuple[Any, ...], named: dict[str, Any], fields: tuple[str, ...] = ()) -> Any:
    """After its tensors, a call has an options object, or else `fields` and then a timeout."""
    if rest and type(rest[0]) in _OPTIONS:
        return rest[0]
    if "opts" in named:
        return named["opts"]
    fields = (*fields, "timeout")
    if len(rest) > len(fields) or not named.keys() <= set(fields[len(rest) :]):
        raise TypeError(f"after the tensors, expected options or else {', '.join(fields)}")
    given = dict(zip(fields, rest, strict=False)) | named
    return SimpleNamespace(
        rootRank=given.get("root", 0),
        reduceOp=given.get("op", ReduceOp.SUM),
        timeout=given.get("timeout"),
        asyncOp=True,
    )


def read_operator(opts: Any) -> Operator:
    op = opts.reduceOp
    # Its state ends with the factor, which older versions of PyTorch show in no other way.
    return OPERATORS.get(hash(op)) or ScaledSum(op.__getstate__()[1])


def seconds(timeout: timedelta | None) -> float | None:
    """PyTorch spells "no limit of its own" as None, as zero and as -1 ms."""
    return timeout.total_seconds() if timeout is not None and timeout > _ZERO else None
