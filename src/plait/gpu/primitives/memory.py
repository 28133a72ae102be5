"""Every thread's own loads and stores, and the ordering between GPUs, as each vendor needs them.

For NVIDIA's GPUs they are PTX. Triton would choose a layout and a width for each of its own, and
its releases choose differently. This way an element stays with its thread, and a unit is 128 bits.
Where the mask is false, nothing is touched, and a load gives zero.
"""

from typing import Any

import triton
import triton.language as tl

_FIRST_THREAD = (
    "{ .reg .pred p; .reg .u32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; mov.u64 $0, 0; "
)
_SIGNAL_ONCE = tl.constexpr(_FIRST_THREAD + "@p st.relaxed.sys.global.b64 [$1], $2; }")
_COUNT_ONCE = tl.constexpr(
    _FIRST_THREAD + "@p ld.relaxed.sys.global.b64 $0, [$1]; add.s64 $0, $0, 1; "
    "@p st.relaxed.sys.global.b64 [$1], $0; }"
)


def backend(_semantic: Any = None) -> tl.constexpr:
    """What the caller is being compiled for. `tl.target_info` knows only this machine's GPU."""
    return tl.constexpr(_semantic.builder.options.backend_name if _semantic else "interpreter")


def capability(_semantic: Any = None) -> tl.constexpr:
    """The compute capability that it is being compiled for, such as 90, or zero if not NVIDIA's."""
    is_cuda = backend(_semantic) == "cuda"
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")) if is_cuda else 0)


backend.__triton_builtin__ = capability.__triton_builtin__ = True  # type: ignore[attr-defined]


@triton.constexpr_function
def _masked(instruction: str, operands: int, results: int) -> str:
    zeros = "".join([f"mov.u64 ${k}, 0; " for k in range(results)])
    return f"{{ .reg .pred p; setp.ne.u32 p, ${results + operands}, 0; {zeros}@p {instruction}; }}"


@triton.constexpr_function
def _constraints(operands: int, results: int) -> str:
    return "=l," * results + "l," * operands + "r,~{memory}"


@triton.jit
def _ptx(
    INSTRUCTION: tl.constexpr, operands: tl.tuple, mask: tl.tensor, RESULTS: tl.constexpr = 1
) -> Any:
    """Results and operands have 64 bits, and are numbered in that order. Even a store needs one."""
    return tl.inline_asm_elementwise(
        _masked(INSTRUCTION, len(operands), RESULTS),
        _constraints(len(operands), RESULTS),
        operands + (mask.to(tl.int32),),  # noqa: RUF005  (Triton cannot unpack here.)
        tl.int64 if RESULTS == 1 else (tl.int64, tl.int64),
        is_pure=False,
        pack=1,
    )


@triton.constexpr_function
def _sized(instruction: str, nbytes: int) -> str:
    return instruction.replace("#", str(8 * nbytes))


@triton.constexpr_function
def _piece(nbytes: int) -> tl.dtype:
    return {1: tl.uint8, 2: tl.uint16, 4: tl.uint32, 8: tl.int64}[nbytes]


@triton.jit
def word_at(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int64))


@triton.jit
def load(address: tl.tensor, mask: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """So many aligned bytes, as the lowest of a word."""
    if backend() == "cuda":
        return _ptx(_sized("ld.global.u# $0, [$1]", BYTES), (address,), mask)
    else:
        return tl.load(address.to(tl.pointer_type(_piece(BYTES))), mask, 0).to(tl.int64)


@triton.jit
def store(address: tl.tensor, word: tl.tensor, mask: tl.tensor, BYTES: tl.constexpr) -> None:
    if backend() == "cuda":
        _ptx(_sized("st.global.u# [$1], $2", BYTES), (address, word), mask)
    else:
        tl.store(address.to(tl.pointer_type(_piece(BYTES))), word, mask)


@triton.jit
def load_unit(address: tl.tensor, mask: tl.tensor) -> tl.tuple:
    if backend() == "cuda":
        return _ptx("ld.global.v2.b64 {$0, $1}, [$2]", (address,), mask, 2)
    else:
        words = word_at(address)
        return tl.load(words, mask, 0), tl.load(words + 1, mask, 0)


@triton.jit
def store_unit(address: tl.tensor, unit: tl.tuple, mask: tl.tensor) -> None:
    if backend() == "cuda":
        _ptx("st.global.v2.b64 [$1], {$2, $3}", (address, unit[0], unit[1]), mask)
    else:
        words = word_at(address)
        tl.store(words, unit[0], mask)
        tl.store(words + 1, unit[1], mask)


@triton.jit
def opaque(word: tl.tensor) -> tl.tensor:
    """An optimisation barrier: what is computed from the word is not hoisted, to hold registers."""
    if backend() == "cuda":
        return tl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [word], tl.int64, False, 1)
    else:
        return word


@triton.jit
def prefetch(address: tl.tensor, mask: tl.tensor) -> None:
    if backend() == "cuda":
        _ptx("prefetch.global.L2 [$1]", (address,), mask)


@triton.jit
def read(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A word that a peer may be writing, read whole and past the caches. It orders nothing."""
    if backend() == "cuda":
        return _ptx("ld.relaxed.sys.global.b64 $0, [$1]", (address,), mask)
    else:
        return tl.load(word_at(address), mask, 0, cache_modifier=".cv", volatile=True)


@triton.jit
def signal(address: tl.tensor, word: tl.tensor, mask: tl.tensor) -> None:
    """The store that a `read` may race with. NVIDIA's GPUs have no atomics over PCIe."""
    if backend() == "cuda":
        _ptx("st.relaxed.sys.global.b64 [$1], $2", (address, word), mask)
    else:
        tl.store(word_at(address), word, mask, cache_modifier=".wt")


@triton.jit
def read_unit(address: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Each word is whole, though the pair may not be."""
    if backend() == "cuda":
        return _ptx("ld.relaxed.sys.global.v2.b64 {$0, $1}, [$2]", (address,), mask, 2)
    else:
        return read(address, mask), read(address + 8, mask)


@triton.jit
def signal_unit(address: tl.tensor, unit: tl.tuple, mask: tl.tensor) -> None:
    if backend() == "cuda":
        _ptx("st.relaxed.sys.global.v2.b64 [$1], {$2, $3}", (address, unit[0], unit[1]), mask)
    else:
        signal(address, unit[0], mask)
        signal(address + 8, unit[1], mask)


@triton.jit
def acquire(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A barrier passes on to the block what a thread has acquired."""
    if backend() == "cuda":
        return _ptx("ld.acquire.sys.global.b64 $0, [$1]", (address,), mask)
    else:
        return tl.atomic_add(word_at(address), 0, mask, sem="acquire", scope="sys")


@triton.jit
def barrier() -> None:
    """Every thread's accesses come before whatever any thread does next."""
    if backend() == "hip":
        # AMD's barrier does not wait for stores, and a release waits only for those of its wave.
        tl.inline_asm_elementwise("s_waitcnt vmcnt(0)", "=v,~{memory}", [], tl.int32, False, 1)
    tl.debug_barrier()


@triton.jit
def release(address: tl.tensor, word: tl.tensor, mask: tl.tensor) -> None:
    """After a `barrier`, these stores release all that the block has done, with one fence."""
    if backend() == "cuda":
        _ptx("fence.acq_rel.sys", (), mask)
        signal(address, word, mask)
    else:
        tl.atomic_xchg(word_at(address), word, mask, sem="release", scope="sys")


@triton.jit
def acquire_once(address: tl.tensor) -> tl.tensor:
    """One word by one thread, whose result all get through a barrier."""
    return tl.atomic_add(word_at(address), 0, sem="acquire", scope="sys")


@triton.jit
def signal_once(address: tl.tensor, word: tl.tensor) -> None:
    """One word by one thread."""
    if backend() == "cuda":
        operands = address, word
        tl.inline_asm_elementwise(_SIGNAL_ONCE, "=l,l,l,~{memory}", operands, tl.int64, False, 1)
    else:
        tl.atomic_xchg(word_at(address), word, sem="relaxed", scope="sys")


@triton.jit
def count_once(address: tl.tensor) -> None:
    """Add one to a word that only this block writes."""
    if backend() == "cuda":
        tl.inline_asm_elementwise(_COUNT_ONCE, "=l,l,~{memory}", [address], tl.int64, False, 1)
    else:
        tl.atomic_add(word_at(address), 1, sem="relaxed", scope="sys")
