"""Which calls a precision covers: the communicator's rules, for use before there is a call."""

from typing import TYPE_CHECKING, Any

import numpy as np

from plait.compiler.plan import Precision
from plait.planner.narrowing import NARROWING, REDUCING, Narrowing

if TYPE_CHECKING:
    from plait.settings import Settings


def check_name(precision: str | None) -> None:
    if precision not in (None, *Precision.__members__):
        raise ValueError(f"unknown precision {precision!r}: choose from fp8, int8, bf16, exact")


def refusal(
    collective: str, dtype: np.dtype[Any], op: str | None, settings: "Settings"
) -> str | None:
    """Why `precision=` would be an error for such a call."""
    if collective not in NARROWING:
        return f"a precision is for {', '.join(NARROWING)}, not {collective}"
    if dtype.name not in ("float32", "bfloat16", "float16"):
        return f"a precision is for float32, bfloat16 and float16, not {dtype.name}"
    if op not in (None, "sum", "avg"):
        return f"a precision is for sum and avg, not {op}"
    if settings.reproducible and collective in REDUCING:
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
    if Narrowing(allowed, dtype.itemsize).wire >= 1:
        return f"{allowed.name} is no shorter than {dtype.name}"
    return None
