"""Connections: counting messages, and waiting for all of a batch's messages and room at once.

A message's flag has its number on the connection, and the digest mixed with the length of its
block. So another call's message is never taken: the wait goes on, and the host finds out why. A
credit is the same word, sent back.

A number has 31 bits, which wrap, and a top bit that is set. Zero stands for what is no wire.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.compiler.plan import Protocol
from plait.gpu import layout
from plait.gpu.primitives import batches, memory, waits

LINE = tl.constexpr(layout.LINE)
LL_SLOTS = tl.constexpr(layout.SLOTS[Protocol.ll])
LATE = tl.constexpr(1 << 30)

_LL_SLOT = tl.constexpr(layout.SLOT_BYTES[Protocol.ll])
_SLOTS = tl.constexpr(layout.SLOTS[Protocol.simple])
_SLOT = tl.constexpr(layout.SLOT_BYTES[Protocol.simple])
_FIRST_SLOT, _PEERS = tl.constexpr(layout.FIRST_SLOT), tl.constexpr(layout.PEERS)
_FREED, _SENT, _RECEIVED = map(tl.constexpr, (layout.FREED, layout.SENT, layout.RECEIVED))
_TOP_BIT = tl.constexpr(-layout.NUMBERS)


class Ends(NamedTuple):
    """The connections' ends among a decode group's operands."""

    incoming: tl.tensor
    outgoing: tl.tensor
    leads: tl.tensor  # Of the rows that share a step, one waits, counts and signals.
    peer: tl.tensor
    inbox: tl.tensor  # This rank's for the peer.
    distance_at: tl.tensor  # Of the word that says how far the peer's for this rank is from that.


class Messages(NamedTuple):
    """Each end's next."""

    number: tl.tensor
    payload: tl.tensor  # In the receiver's inbox, a line after the flag.
    digest: tl.tensor


@triton.jit
def find_ends(operands: tl.tensor, own: tl.tensor, connections: tl.tensor) -> Ends:
    """`connections` is how far the inboxes of this block's channel are from the first one's."""
    kind, peer = batches.field(operands, batches.KIND), batches.field(operands, batches.PEER)
    incoming, outgoing = kind == batches.INCOMING, kind == batches.OUTGOING
    leads = (incoming | outgoing) & (batches.field(operands, batches.SHARE) == 0)
    inbox = own + (batches.field(operands, batches.NUMBER) * LINE + connections).to(tl.uint32)
    return Ends(incoming, outgoing, leads, peer, inbox, own + _PEERS + 8 * peer)


@triton.jit
def _counter(ends: Ends) -> tl.tensor:
    """The counters are on the device, so a launch has the same arguments when it is replayed."""
    return ends.inbox + tl.where(ends.outgoing, _SENT, _RECEIVED)


@triton.jit
def read_inboxes(ends: Ends) -> tl.tuple:
    """Start the loads that `next_messages` needs."""
    counted = memory.load(_counter(ends), ends.incoming | ends.outgoing, 8)
    distance = memory.load(ends.distance_at, ends.outgoing, 8)
    # It orders nothing, as a sender only has to write after it, and no store is speculated.
    return counted, distance, memory.read(ends.inbox + _FREED, ends.outgoing)


@triton.jit
def _has_room(number: tl.tensor, credit: tl.tensor, LL: tl.constexpr) -> tl.tensor:
    return number - (credit >> 32).to(tl.int32) & ~_TOP_BIT <= (LL_SLOTS if LL else _SLOTS)


@triton.jit
def next_messages(ends: Ends, inboxes: tl.tuple, digest: tl.tensor, LL: tl.constexpr) -> tl.tuple:
    """Also which ends have to wait, for their message or for room."""
    counted, distance, credit = inboxes
    number = tl.where(ends.incoming | ends.outgoing, counted.to(tl.int32) + 1 | _TOP_BIT, 0)
    slot = (number & (LL_SLOTS if LL else _SLOTS) - 1) * (_LL_SLOT if LL else _SLOT)
    payload = ends.inbox + distance + (_FIRST_SLOT + LINE + slot)
    return Messages(number, payload, digest), ends.incoming | ~_has_room(number, credit, LL)


@triton.jit
def digest(call: tl.tuple, length: tl.tensor) -> tl.tensor:
    return call[0].to(tl.int32) + length.to(tl.int32) * 0x61C88647 + (length >> 32).to(tl.int32)


@triton.jit
def count(ends: Ends, messages: Messages, mask: tl.tensor) -> None:
    memory.barrier()  # Every row has loaded the counter.
    memory.store(_counter(ends), messages.number.to(tl.int64), mask, 8)


@triton.jit
def wait(
    call: tl.tuple,
    progress: tl.tuple,
    ends: Ends,
    messages: Messages,
    late: tl.tensor,
    piggyback: tl.tensor,
    LL: tl.constexpr,
) -> tl.tuple:
    """For these ends' messages and for room, each polled by a thread of its own.

    Beside `ok` it returns the block's largest `piggyback`, which saves the caller a reduction of
    its own. Those must be less than `LATE`.
    """
    polled = tl.where(ends.incoming, messages.payload - LINE, ends.inbox + _FREED)
    spins = progress[0] * 0
    ok, largest = spins == 0, spins + LATE
    while ok & (largest >= LATE):
        # The cells of `ll` show by themselves that they have come.
        found = memory.read(polled, late) if LL else memory.acquire(polled, late)
        is_next = ends.incoming & ((found >> 32).to(tl.int32) == messages.number)
        has_come = is_next & (found.to(tl.int32) == messages.digest)
        late &= ~(has_come | ends.outgoing & _has_room(messages.number, found, LL))
        culprit = ends.peer + 1 + tl.where(is_next, waits.FOREIGN, 0)
        largest = batches.largest_of_block(tl.where(late, LATE + culprit, piggyback))
        if largest >= LATE:
            ok, spins = waits.spin(call, progress, largest - LATE, spins)
    waits.end_wait(call, spins)
    return ok, largest


@triton.jit
def _flag(messages: Messages) -> tl.tensor:
    return messages.number.to(tl.int64) << 32 | messages.digest.to(tl.uint32).to(tl.int64)


@triton.jit
def notify(ends: Ends, messages: Messages, mask: tl.tensor, LL: tl.constexpr) -> None:
    """Tell the peers that the batch is done, with flags and credits.

    A flag of `ll` orders nothing, and only says when the cells are worth reading. A credit needs no
    fence, as all that the block has read has arrived.
    """
    sends, receives = mask & ends.outgoing, mask & ends.incoming
    if LL:
        memory.signal(messages.payload - LINE, _flag(messages), sends)
    distance = memory.load(ends.distance_at, receives, 8)
    memory.barrier()
    if not LL:
        memory.release(messages.payload - LINE, _flag(messages), sends)
    memory.signal(ends.inbox + distance + _FREED, _flag(messages), receives)
