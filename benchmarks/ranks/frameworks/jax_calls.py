"""Times compiled JAX functions."""

import time
from collections.abc import Callable

import jax


def timed(function: Callable, x: jax.Array, calls: int) -> tuple[tuple[int, int], jax.Array]:
    """Only the last result is awaited, so JAX may queue one call while another runs."""
    start = time.monotonic_ns()
    for _ in range(calls):
        y = function(x)
    y.block_until_ready()
    return (start, time.monotonic_ns()), y
