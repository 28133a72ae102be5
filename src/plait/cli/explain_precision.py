"""For `plait explain`: the precision that a call would travel in, and why."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.bench.precisions import exemption, refusal
from plait.planner.spec import find_precision

if TYPE_CHECKING:
    from plait.planner import Explanation
    from plait.settings import Settings


def with_precision(
    explain: Callable[..., "Explanation[Any]"],
    collective: str,
    dtype: np.dtype[Any],
    op: str,
    forced: str | None,
    settings: "Settings",
) -> tuple["Explanation[Any]", str | None]:
    """`explain` is `plait.explain`, bound to the call. No sentence if no precision is asked for."""
    find_precision(forced)
    if forced == "exact":
        return explain(), "The call stays exact, because --precision says so."
    if forced:
        if reason := refusal(collective, dtype, op, settings):
            raise ValueError(reason)
        explanation = explain(precision=forced)
        sentence = f"The call uses {forced}, because --precision forces it."
    elif not settings.precision:
        return explain(), None
    elif reason := exemption(collective, dtype, op, settings):
        return explain(), f"The call stays exact, because {reason}."
    else:
        allowed = settings.precision[collective].name
        options = {"precision": allowed, "may_be_exact": True}
        explanation = predicted = explain(**options)
        if any(option.measured for option in explanation.options):
            predicted = explain(**options, _timings=None)  # The planner compares by the model.
        sentence = _weighed(predicted, allowed)
    if explanation.topology.ranks == 1:
        sentence = "The call stays exact, because one rank sends nothing."
    return explanation, sentence


def _weighed(explanation: "Explanation[Any]", allowed: str) -> str:
    exact, quantized = (
        min((each.seconds for each in explanation.options if each.precision == name), default=0)
        for name in ("exact", allowed)
    )
    if not quantized:
        return "The call stays exact, because PLAIT_PRECISION leaves calls this short alone."
    gain = exact / quantized
    speed = f"predicted to be {gain:.2f} times as fast"
    if explanation.options[0].precision == allowed:
        return f"The call uses {allowed}, because PLAIT_PRECISION allows it and it is {speed}."
    verdict = "too little gain" if round(gain, 2) > 1 else "no gain"
    return f"The call stays exact, because {allowed} is {speed}, which is {verdict}."
