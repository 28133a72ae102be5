"""Connections: counting messages, and waiting for all of a batch's messages and room at once.

A message's flag has its number on the connection, and the digest mixed with the length of its
block. So another call's message is never taken: the wait goes on, and the host finds out why.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.compiler.plan import Protocol
from plait.gpu import layout
from plait.gpu.primitives import batches, memory, waits

LINE = tl.constexpr(layout.LINE)
LL_SLOTS = tl.constexpr(layout.SLOTS[Protocol.ll])

_LL_SLOT = tl.constexpr(layout.SLOT_BYTES[Protocol.ll])
_SLOTS = tl.constexpr(layout.SLOTS[Protocol.simple])
_SLOT = tl.constexpr(layout.SLOT_BYTES[Protocol.simple])
_FIRST_SLOT, _PEERS = tl.constexpr(layout.FIRST_SLOT), tl.constexpr(layout.PEERS)
_FREED, _SENT, _RECEIVED = map(tl.constexpr, (layout.FREED, layout.SENT, layout.RECEIVED))


class Ends(NamedTuple):
    """The connections' ends among a batch's operands."""

    incoming: tl.tensor
    outgoing: tl.tensor
    leads: tl.tensor  # Of the rows that share a step, one waits, counts and signals.
    peer: tl.tensor
    ours: tl.tensor  # This rank's inbox for the peer,
    theirs: tl.tensor  # and the peer's for this rank.
    number: tl.tensor  # Of the message.
    slot: tl.tensor  # In the receiver's inbox.
    has_room: tl.tensor  # Known without a wait.


@triton.jit
def _counter(ours: tl.tensor, outgoing: tl.tensor) -> tl.tensor:
    """The counters are on the device, so a launch has the same arguments when it is replayed."""
    return ours + tl.where(outgoing, _SENT, _RECEIVED)


@triton.jit
def find_ends(
    operands: tl.tensor, own: tl.tensor, connections: tl.tensor, LL: tl.constexpr
) -> Ends:
    """`connections` is how far the inboxes of this block's channel are from the first one's."""
    SLOTS: tl.constexpr = LL_SLOTS if LL else _SLOTS
    kind, peer = batches.field(operands, batches.KIND), batches.field(operands, batches.PEER)
    incoming, outgoing = kind == batches.INCOMING, kind == batches.OUTGOING
    is_wire = incoming | outgoing
    ours = own + (batches.field(operands, batches.NUMBER) * LINE + connections)
    number = memory.load(_counter(ours, outgoing), is_wire, 8) + 1
    theirs = ours + memory.load(own + _PEERS + 8 * peer, is_wire, 8)
    # It orders nothing, as a sender only has to write after it, and no store is speculated.
    freed = memory.read(ours + _FREED, outgoing)
    offset = _FIRST_SLOT + (number.to(tl.int32) & SLOTS - 1) * (_LL_SLOT if LL else _SLOT)
    slot = tl.where(outgoing, theirs, ours) + offset
    leads = is_wire & (batches.field(operands, batches.SHARE) == 0)
    return Ends(
        incoming, outgoing, leads, peer, ours, theirs, number, slot, number - freed <= SLOTS
    )


@triton.jit
def flag(call: tl.tuple, number: tl.tensor, length: tl.tensor) -> tl.tensor:
    digest = call[0].to(tl.int32) + length.to(tl.int32) * 0x61C88647 + (length >> 32).to(tl.int32)
    return number << 32 | digest.to(tl.uint32).to(tl.int64)


@triton.jit
def wait(
    call: tl.tuple,
    progress: tl.tuple,
    ends: Ends,
    mask: tl.tensor,
    flags: tl.tensor,
    LL: tl.constexpr,
) -> tl.tensor:
    """For the messages with these flags and for room, each polled by a thread of its own."""
    late = mask & (ends.incoming | ~ends.has_room)
    polled = tl.where(ends.incoming, ends.slot, ends.ours + _FREED)
    spins = progress[0] * 0
    ok = spins == 0
    is_late = ok
    while ok & is_late:
        # The cells of `ll` show by themselves that they have come.
        found = memory.read(polled, late) if LL else memory.acquire(polled, late)
        is_full = ends.number - found > (LL_SLOTS if LL else _SLOTS)
        late &= tl.where(ends.incoming, found != flags, is_full)
        foreign = ends.incoming & (found >> 32 == flags >> 32)
        culprit = batches.largest_of_block(
            tl.where(late, ends.peer + 1 + tl.where(foreign, waits.FOREIGN, 0), 0)
        )
        is_late = culprit != 0
        if is_late:
            ok, spins = waits.spin(call, progress, culprit, spins)
    waits.end_wait(call, spins)
    return ok


@triton.jit
def count(ends: Ends, mask: tl.tensor) -> None:
    """After the wait, whose barrier follows every row's load of the counter."""
    memory.store(_counter(ends.ours, ends.outgoing), ends.number, mask, 8)


@triton.jit
def notices(ends: Ends, flags: tl.tensor) -> tl.tuple:
    """What tells each peer that the batch is done, and where: a flag, or else a credit."""
    addresses = tl.where(ends.outgoing, ends.slot, ends.theirs + _FREED)
    return addresses, tl.where(ends.outgoing, flags, ends.number)
