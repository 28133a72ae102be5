"""The `ll` protocol. A cell is 8 bytes, half data and half the number of its message.

Cells are written and read whole, so a short message needs no fence. A slot has the cells of the
words' lower halves, and then those of their upper halves.
"""

import triton
import triton.language as tl

from plait.compiler.plan import Protocol
from plait.gpu import layout
from plait.gpu.steps import memory, wires

WORDS = tl.constexpr(layout.SLICE_BYTES[Protocol.ll] // 8)

_SLOTS = tl.constexpr(layout.SLOTS[Protocol.ll])
_WIPE_EVERY = tl.constexpr(layout.WIPE_EVERY)


@triton.jit
def send(
    call: tl.tuple,
    link: tl.tuple,
    number: tl.tensor,
    length: tl.tensor,
    words: tl.tensor,
    n: tl.tensor,
) -> None:
    slot, offsets = wires.slot(link[1], number, True), tl.arange(0, WORDS) * 8
    # In mid-period, so that every cell has had a number before they come round to zero.
    wipes = (number + _WIPE_EVERY // 2) % _WIPE_EVERY < _SLOTS
    cells, mask = slot + wires.LINE + offsets, offsets < tl.where(wipes, 8 * WORDS, n)
    memory.write_cells(cells, number << 32 | words & 0xFFFFFFFF, mask)
    memory.write_cells(cells + 8 * WORDS, number << 32 | words >> 32 & 0xFFFFFFFF, mask)
    memory.signal(slot, wires.flag(call, number, length), False)


@triton.jit
def _look(
    call: tl.tuple, links: tl.tuple, numbers: tl.tuple, length: tl.tensor, n: tl.tensor
) -> tl.tuple:
    """Each message's words, and who is to blame if some are not there yet."""
    offsets = tl.arange(0, WORDS) * 8
    culprits = tl.zeros((WORDS,), tl.int32)
    messages: tl.tuple = ()
    for k in tl.static_range(len(links)):
        slot = wires.slot(links[k][0], numbers[k], True)
        expected = wires.flag(call, numbers[k], length)
        found = memory.read_cells(slot + offsets, offsets == 0)
        lower = memory.read_cells(slot + wires.LINE + offsets, offsets < n)
        upper = memory.read_cells(slot + wires.LINE + 8 * WORDS + offsets, offsets < n)
        stale = ((lower ^ expected) | (upper ^ expected)) >> 32 != 0
        late = (offsets < n) & stale | (offsets == 0) & (found != expected)
        foreign = (offsets == 0) & wires.is_foreign(found, expected)
        culprit = links[k][2] + 1 + foreign.to(tl.int32) * wires.FOREIGN
        culprits = tl.maximum(culprits, tl.where(late, culprit, 0))
        messages += (upper << 32 | lower & 0xFFFFFFFF,)
    return messages, tl.max(culprits)


@triton.jit
def receive(
    ok: tl.tensor,
    call: tl.tuple,
    links: tl.tuple,
    numbers: tl.tuple,
    length: tl.tensor,
    n: tl.tensor,
) -> tl.tuple:
    """All of a step's messages are polled together, so many take no longer than one."""
    messages, culprit = _look(call, links, numbers, length, n)
    spins = numbers[0] * 0
    while ok & (culprit != 0):
        spins += 1
        ok = wires.persevere(call, numbers[0], culprit, spins)
        messages, culprit = _look(call, links, numbers, length, n)
    wires.end_wait(call, spins)
    return ok, messages
