"""The accesses that other GPUs and the host may race with, as each vendor needs them."""

from typing import Any

import triton
import triton.language as tl

_FIRST_THREAD = (
    "{ .reg .pred p; .reg .u32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; mov.u32 $0, 0;"
)
_FENCE = tl.constexpr(_FIRST_THREAD + " @p fence.acq_rel.sys; }")
_SIGNAL = tl.constexpr(_FIRST_THREAD + " @p st.relaxed.sys.global.b64 [$1], $2; }")
_SCATTER = tl.constexpr(
    "{ .reg .pred p; setp.ne.u32 p, $3, 0; mov.u32 $0, 0; @p st.relaxed.sys.global.b64 [$1], $2; }"
)


def backend(_semantic: Any = None) -> tl.constexpr:
    """What the caller is being compiled for. `tl.target_info` knows only this machine's GPU."""
    return tl.constexpr(_semantic.builder.options.backend_name if _semantic else "interpreter")


backend.__triton_builtin__ = True  # type: ignore[attr-defined]


@triton.jit
def word_at(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int64))


@triton.jit
def peek(address: tl.tensor) -> tl.tensor:
    """An acquiring load by one thread, whose result all get through a barrier."""
    return tl.atomic_add(word_at(address), 0, sem="acquire", scope="sys")


@triton.jit
def fence() -> None:
    """With the `signal`s after it, releases what any thread of the block has done before."""
    tl.debug_barrier()
    if backend() == "cuda":
        tl.inline_asm_elementwise(_FENCE, "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def signal(address: tl.tensor, value: tl.tensor, RELEASES: tl.constexpr) -> None:
    """NVIDIA's GPUs have no atomics over PCIe, and one fence there serves all of a step's flags."""
    if backend() == "cuda":
        tl.inline_asm_elementwise(_SIGNAL, "=r,l,l,~{memory}", [address, value], tl.int32, False, 1)
    elif RELEASES:
        tl.atomic_xchg(word_at(address), value, sem="release", scope="sys")
    else:
        tl.atomic_xchg(word_at(address), value, sem="relaxed", scope="sys")


@triton.jit
def write_cells(addresses: tl.tensor, cells: tl.tensor, mask: tl.tensor) -> None:
    """Each is written whole, and past the caches."""
    if backend() == "cuda":
        operands = addresses, cells, mask.to(tl.int32)
        tl.inline_asm_elementwise(_SCATTER, "=r,l,l,r,~{memory}", operands, tl.int32, False, 1)
    else:
        tl.store(word_at(addresses), cells, mask, cache_modifier=".wt")


@triton.jit
def read_cells(addresses: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """There must be at least one for each thread, or two threads might see one cell differently."""
    if backend() == "hip":
        return tl.load(word_at(addresses), mask, 0, cache_modifier=".cv", volatile=True)
    else:
        return tl.load(word_at(addresses), mask, 0, volatile=True)
