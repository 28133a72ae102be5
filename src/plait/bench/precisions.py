"""Which calls a precision covers: the communicator's rules, for use before there is a call."""

from typing import TYPE_CHECKING, Any

import numpy as np

from plait.planner.quantization import Quantization
from plait.planner.spec import CallSpec

if TYPE_CHECKING:
    from plait.settings import Settings


def refusal(
    collective: str, dtype: np.dtype[Any], op: str | None, settings: "Settings"
) -> str | None:
    """Why `precision=` would be an error for such a call."""
    spec = CallSpec(collective, dtype.name, op or "sum")
    if reason := spec.why_exact():
        return reason
    if settings.reproducible and spec.depends_on_order:
        return "PLAIT_REPRODUCIBLE is set, which keeps sums exact"
    return None


def exemption(
    collective: str, dtype: np.dtype[Any], op: str | None, settings: "Settings"
) -> str | None:
    """Why PLAIT_PRECISION leaves such a call exact at any length."""
    if reason := refusal(collective, dtype, op, settings):
        return reason
    if not (allowed := (settings.precision or {}).get(collective)):
        return f"PLAIT_PRECISION names no precision for {collective}"
    if Quantization(allowed, dtype.itemsize).wire >= 1:
        return f"{allowed.name} is no shorter than {dtype.name}"
    return None
