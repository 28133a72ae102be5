"""Connections: counting messages, waiting for room, and the `simple` protocol.

A `link` is this rank's inbox for a peer, the peer's inbox for this rank, and the peer's number.
A `call` is its stamp, the board, and this block's report on it. A stamp has the call's number in
its upper half, and a digest in its lower.

A message's flag has its number on the connection, and the digest mixed with the length of its
block. So another call's message is never taken: the wait goes on, and the host finds out why.
Once `ok` is false the host has said stop, and nothing waits or is sent any more.
"""

import triton
import triton.language as tl

from plait.compiler.plan import Protocol
from plait.gpu import layout
from plait.gpu.steps import memory

FOREIGN = tl.constexpr(1 << 15)  # native/engine/board.h says what a report holds.
LINE = tl.constexpr(layout.LINE)

_LL, _SIMPLE = Protocol.ll, Protocol.simple
_LL_SLOTS, _LL_SLOT = tl.constexpr(layout.SLOTS[_LL]), tl.constexpr(layout.SLOT_BYTES[_LL])
_SLOTS, _SLOT = tl.constexpr(layout.SLOTS[_SIMPLE]), tl.constexpr(layout.SLOT_BYTES[_SIMPLE])
_FIRST_SLOT, _INBOXES = tl.constexpr(layout.FIRST_SLOT), tl.constexpr(layout.INBOXES_BYTES)
_FREED, _KNOWN_FREED = tl.constexpr(layout.FREED), tl.constexpr(layout.KNOWN_FREED)
_SENT, _RECEIVED = tl.constexpr(layout.SENT), tl.constexpr(layout.RECEIVED)
_STOP, _REPORTS = tl.constexpr(layout.STOP), tl.constexpr(layout.REPORTS)
_REPORT_BYTES, _REFUSED = tl.constexpr(layout.REPORT_BYTES), tl.constexpr(layout.REFUSED)
_RUNNING = tl.constexpr(layout.RUNNING)

# The board is across PCIe. So many spins take about half a millisecond.
_SPINS_PER_LOOK = tl.constexpr(1024)


@triton.jit
def begin(stamp: tl.tensor, board: tl.tensor, block: tl.tensor) -> tl.tuple:
    return stamp, board, board + _REPORTS + block * _REPORT_BYTES


@triton.jit
def enter(call: tl.tuple, own: tl.tensor) -> tl.tensor:
    """Whether this block may run: no other call's block is running, and none has failed.

    Two calls at once would share slots, and one behind a failed call would pass its results on.
    Each running block has added its call's token, whose lowest byte counts them.
    """
    token = call[0] << 8 | 1
    before = tl.atomic_add(memory.word_at(own + _RUNNING), token, sem="acquire", scope="sys")
    ok = before == (before & 0xFF) * token
    if not ok:
        memory.signal(call[1] + _REFUSED, token, False)
    return ok


@triton.jit
def leave(ok: tl.tensor, call: tl.tuple, own: tl.tensor) -> None:
    """It releases the counters. A failure leaves a remainder that no count explains."""
    change = tl.where(ok, 0, 1 << 8) - (call[0] << 8 | 1)
    tl.debug_barrier()
    tl.atomic_add(memory.word_at(own + _RUNNING), change, sem="release", scope="sys")


@triton.jit
def link(ours: tl.tensor, theirs: tl.tensor, connection: tl.tensor, PEER: tl.constexpr) -> tl.tuple:
    offset = connection * _INBOXES
    return ours + offset, theirs + offset, tl.full((), PEER, tl.int32)


@triton.jit
def open_sender(link: tl.tuple) -> tl.tuple:
    """The counters are on the device, so a launch has the same arguments when it is replayed."""
    return tl.load(memory.word_at(link[0] + _SENT)), tl.load(memory.word_at(link[0] + _KNOWN_FREED))


@triton.jit
def close_sender(link: tl.tuple, sent: tl.tensor, freed: tl.tensor) -> None:
    tl.store(memory.word_at(link[0] + _SENT), sent)
    tl.store(memory.word_at(link[0] + _KNOWN_FREED), freed)


@triton.jit
def open_receiver(link: tl.tuple) -> tl.tensor:
    return tl.load(memory.word_at(link[0] + _RECEIVED))


@triton.jit
def close_receiver(link: tl.tuple, received: tl.tensor) -> None:
    tl.store(memory.word_at(link[0] + _RECEIVED), received)


@triton.jit
def slot(inbox: tl.tensor, number: tl.tensor, LL: tl.constexpr) -> tl.tensor:
    if LL:
        return inbox + _FIRST_SLOT + (number & (_LL_SLOTS - 1)) * _LL_SLOT
    else:
        return inbox + _FIRST_SLOT + (number & (_SLOTS - 1)) * _SLOT


@triton.jit
def incoming(link: tl.tuple, number: tl.tensor) -> tl.tensor:
    return slot(link[0], number, False) + LINE


@triton.jit
def outgoing(link: tl.tuple, number: tl.tensor) -> tl.tensor:
    return slot(link[1], number, False) + LINE


@triton.jit
def flag(call: tl.tuple, number: tl.tensor, length: tl.tensor) -> tl.tensor:
    return number << 32 | (call[0] + length * 0x61C88647 + (length >> 32)) << 32 >> 32 & 0xFFFFFFFF


@triton.jit
def is_foreign(found: tl.tensor, expected: tl.tensor) -> tl.tensor:
    return (found != expected) & (found >> 32 == expected >> 32)


@triton.jit
def persevere(call: tl.tuple, number: tl.tensor, culprit: tl.tensor, spins: tl.tensor) -> tl.tensor:
    """Whether to spin once more. A long wait shows on the board."""
    ok = spins > 0
    if (spins % _SPINS_PER_LOOK == 0) | (memory.backend() == "interpreter"):
        looks = spins if memory.backend() == "interpreter" else spins // _SPINS_PER_LOOK
        memory.signal(call[2] + 8, looks, False)
        memory.signal(call[2], call[0] >> 32 << 32 | (number & 0xFFFF) << 16 | culprit, False)
        ok = memory.peek(call[1] + _STOP) == 0
    return ok


@triton.jit
def end_wait(call: tl.tuple, spins: tl.tensor) -> None:
    if (spins >= _SPINS_PER_LOOK) | (memory.backend() == "interpreter"):
        memory.signal(call[2], spins * 0, False)


@triton.jit
def await_room(
    ok: tl.tensor,
    call: tl.tuple,
    link: tl.tuple,
    number: tl.tensor,
    freed: tl.tensor,
    LL: tl.constexpr,
) -> tl.tuple:
    needed = number - (_LL_SLOTS if LL else _SLOTS)
    spins = number * 0
    while ok & (freed < needed):
        freed = memory.peek(link[0] + _FREED)
        if freed < needed:
            spins += 1
            ok = persevere(call, number, link[2] + 1, spins)
    end_wait(call, spins)
    return ok, freed


@triton.jit
def await_message(
    ok: tl.tensor, call: tl.tuple, link: tl.tuple, number: tl.tensor, length: tl.tensor
) -> tl.tensor:
    expected = flag(call, number, length)
    found, spins = ~expected, number * 0
    while ok & (found != expected):
        found = memory.peek(slot(link[0], number, False))
        if found != expected:
            spins += 1
            culprit = link[2] + 1 + is_foreign(found, expected).to(tl.int32) * FOREIGN
            ok = persevere(call, number, culprit, spins)
    end_wait(call, spins)
    return ok


@triton.jit
def post(call: tl.tuple, link: tl.tuple, number: tl.tensor, length: tl.tensor) -> None:
    """After a fence."""
    memory.signal(slot(link[1], number, False), flag(call, number, length), True)


@triton.jit
def free(link: tl.tuple, number: tl.tensor, LL: tl.constexpr) -> None:
    """After a fence. For `ll` a barrier will do: the cells have been read, or the wait goes on."""
    memory.signal(link[1] + _FREED, number, not LL)
