"""Plait for JAX."""

from plait.graph import require_jax

require_jax()

from plait.integrations.jax.function import jit  # noqa: E402

__all__ = ["jit"]
