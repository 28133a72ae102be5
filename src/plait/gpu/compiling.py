"""Compiles a kernel for a target, which need not be this machine's, and reports on the result."""

import subprocess
import tempfile
import time
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from plait.compiler.plan import Protocol
from plait.gpu import layout
from plait.gpu.primitives.kernel import run_plan
from plait.gpu.variants import Variant

_HELPER_THREADS = 512
_MAX_REGISTERS = (
    64  # So that a block takes half of a multiprocessor's, and other work fits beside it.
)


TARGETS = ("sm_80", "sm_90", "gfx942")  # Those whose code the tests examine.


class Compiled(NamedTuple):
    """`registers` and `stack_bytes` are a thread's. `code` is PTX, or AMD's assembly."""

    target: str
    registers: int
    stack_bytes: int
    seconds: float
    code: str

    def __str__(self) -> str:
        figures = f"{self.registers} registers, {self.stack_bytes} bytes of stack"
        return f"{self.target}: {figures}, compiled in {self.seconds:.1f} s\n\n{self.code}"


def find_target(name: str) -> GPUTarget:
    if name.startswith("sm_"):
        return GPUTarget("cuda", int(name.removeprefix("sm_")), 32)
    return GPUTarget("hip", name, 64)


def constants_of(variant: Variant, unrolling: int = 1) -> dict[str, object]:
    """For `run_plan`, in the order of its parameters."""
    return {
        "LL": variant.protocol is Protocol.ll,
        "TYPE": getattr(tl, variant.type),
        "OP": variant.op,
        "PRECISION": variant.precision.name,
        "DYNAMIC": variant.dynamic,
        "ROWS": layout.ROWS[variant.protocol],
        "COPY_ACCESSES": variant.copying.accesses * unrolling,
        "ACCESSES": variant.computing.accesses * unrolling,
        "AHEAD": variant.computing.ahead,
        "NARROW_ACCESSES": unrolling,
    }


def compile_for(function: Any, target: GPUTarget, **constants: Any) -> Any:
    """Every other argument is a 64-bit integer, so that one binary serves all calls.

    A kernel that runs plans also has `counts`, a tuple of them, and says how many `ROWS` it has.
    """
    types = dict.fromkeys(constants, "constexpr") | {"counts": ("i64",) * layout.COLUMNS}
    signature = {name: types.get(name, "i64") for name in function.arg_names}
    threads = constants["ROWS"] * layout.COLUMNS if "ROWS" in constants else _HELPER_THREADS
    options = {
        "num_warps": threads // target.warp_size,
        "num_stages": 1,  # No load may move ahead of the wait for it.
        "enable_fp_fusion": False,  # Where a value is rounded belongs to the program.
    }
    if target.backend == "cuda":
        options["maxnreg"] = _MAX_REGISTERS

    return triton.compile(ASTSource(function, signature, constants), target, options)


def compile_variant(variant: Variant, target: str) -> Any:
    """Triton keeps the result on disk, where any process that loads this kernel finds it."""
    return compile_for(run_plan, find_target(target), **constants_of(variant))


def report(variant: Variant, target: str) -> Compiled:
    """It compiles afresh, so that the time is that of a first use."""
    if target not in TARGETS:
        raise ValueError(f"unknown target {target!r}: choose from {', '.join(TARGETS)}")
    if triton.knobs.runtime.interpret:
        raise ValueError("TRITON_INTERPRET is set, with which Triton compiles nothing")
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        start = time.perf_counter()
        kernel = compile_variant(variant, target)
        seconds = time.perf_counter() - start
    if "ptx" in kernel.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
            binary.write(kernel.asm["cubin"])
            binary.flush()
            command = triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name
            usage = subprocess.check_output(command, text=True)
        code, labels = kernel.asm["ptx"], ("REG:", "STACK:")
    else:
        code = usage = kernel.asm["amdgcn"]
        labels = ".vgpr_count:", ".private_segment_fixed_size:"
    registers, stack = (int(usage.partition(label)[2].split()[0]) for label in labels)
    return Compiled(target, registers, stack, seconds, code)
