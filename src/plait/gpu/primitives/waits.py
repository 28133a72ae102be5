"""A call's life on the device: that it runs alone, and that its waits show and can be ended.

A `call` is its stamp and the kernel status. A stamp has the call's number in its upper half, and a
digest in its lower. Once `ok` is false the host has said stop, and nothing waits or is sent any
more.
"""

import triton
import triton.language as tl

from plait.gpu import layout
from plait.gpu.primitives import memory

FOREIGN = tl.constexpr(layout.FOREIGN)

_STOP, _REPORTS = tl.constexpr(layout.STOP), tl.constexpr(layout.REPORTS)
_REPORT_BYTES, _REFUSED = tl.constexpr(layout.REPORT_BYTES), tl.constexpr(layout.REFUSED)
_RUNNING = tl.constexpr(layout.RUNNING)

# The kernel status is across PCIe. So many spins take about half a millisecond.
_SPINS_PER_LOOK = tl.constexpr(1024)


@triton.jit
def block_number() -> tl.tensor:
    return tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def _report(call: tl.tuple) -> tl.tensor:
    return call[1] + _REPORTS + memory.opaque(block_number().to(tl.int64)) * _REPORT_BYTES


@triton.jit
def _add(address: tl.tensor, change: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """The order matters only to a call that the caller has failed to put behind the one before.

    On NVIDIA's GPUs it would add a tenth to every short call, so there it rests on timing: the
    counters went to the one L2 cache a whole batch earlier. AMD's have several such caches.
    """
    SEM: tl.constexpr = "relaxed" if memory.backend() == "cuda" else ORDER
    return tl.atomic_add(memory.word_at(address), change, sem=SEM, scope="gpu")


@triton.jit
def enter(call: tl.tuple, own: tl.tensor) -> tl.tensor:
    """Whether this block may run: no other call's block is running, and none has failed.

    Two calls at once would share slots, and one behind a failed call would pass its results on.
    Each running block has added its call's token, whose lowest byte counts them. Only this GPU
    touches the word and the counters that it guards.
    """
    token = call[0] << 8 | 1
    before = _add(own + _RUNNING, token, "acquire")
    ok = before == (before & 0xFF) * token
    if not ok:
        memory.signal_once(call[1] + _REFUSED, token)
    return ok


@triton.jit
def leave(ok: tl.tensor, call: tl.tuple, own: tl.tensor) -> None:
    """After a barrier. A failure leaves a remainder that no count explains."""
    change = tl.where(ok, 0, 1 << 8) - (memory.opaque(call[0]) << 8 | 1)
    _add(memory.opaque(own) + _RUNNING, change, "release")


@triton.jit
def spin(call: tl.tuple, progress: tl.tuple, culprit: tl.tensor, spins: tl.tensor) -> tl.tuple:
    """Whether the wait may go on, and its count of spins. A long one shows on the kernel status.

    `progress` is the turn and the batch, by which the host tells one wait from the next.
    """
    ok, spins = culprit != 0, spins + 1
    if (spins % _SPINS_PER_LOOK == 0) | (memory.backend() == "interpreter"):
        memory.count_once(_report(call) + 8)
        where = (progress[0] * 251 + progress[1] & 0xFFFF).to(tl.int64) << 16 | culprit
        memory.signal_once(_report(call), call[0] >> 32 << 32 | where)
        ok, spins = memory.acquire_once(call[1] + _STOP) == 0, spins * 0 + _SPINS_PER_LOOK
    return ok, spins


@triton.jit
def end_wait(call: tl.tuple, spins: tl.tensor) -> None:
    if spins >= _SPINS_PER_LOOK:
        memory.signal_once(_report(call), call[0] * 0)
