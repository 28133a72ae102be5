"""Compiles a kernel for a target, which need not be this machine's."""

from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from plait.gpu import layout


def compile_for(function: Any, target: GPUTarget, **constants: object) -> Any:
    """Every other argument is a 64-bit integer, so that one binary serves all calls."""
    signature = {name: "constexpr" if name in constants else "i64" for name in function.arg_names}
    options = {
        "num_warps": layout.THREADS // target.warp_size,
        "num_stages": 1,  # No load may move ahead of the wait for it.
        "enable_fp_fusion": False,  # Where a value is rounded belongs to the program.
    }
    return triton.compile(ASTSource(function, signature, constants), target, options)
