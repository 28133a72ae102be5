"""The `ll` protocol. A cell is 8 bytes, half data and half the number of its message.

Cells are written and read whole, so a message needs no fence. A slot has the cells of the words'
lower halves, and then those of their upper halves.
"""

import triton
import triton.language as tl

from plait.compiler.plan import Protocol
from plait.gpu import layout
from plait.gpu.primitives import memory, places, wires

_HALF = tl.constexpr(layout.SLICE_BYTES[Protocol.ll])


@triton.jit
def refresh(messages: wires.Messages, mask: tl.tensor, n: tl.tensor) -> None:
    """Each message also rewrites one of its slot's unused cells, a different one each time.

    So none is old enough for its number to come round again.
    """
    offset = (messages.number.to(tl.uint32) // wires.LL_SLOTS * 8 % (2 * _HALF)).to(tl.int32)
    is_unused = offset & _HALF - 16 >= n
    memory.signal(messages.payload + offset, messages.number.to(tl.int64) << 32, mask & is_unused)


@triton.jit
def send(address: tl.tensor, number: tl.tensor, unit: tl.tuple, mask: tl.tensor) -> None:
    tag = number.to(tl.int64) << 32
    for half in tl.static_range(2):
        cells = tag | unit[0] >> 32 * half & 0xFFFFFFFF, tag | unit[1] >> 32 * half & 0xFFFFFFFF
        memory.signal_unit(address + half * _HALF, cells, mask)


@triton.jit
def load(address: tl.tensor, is_wire: tl.tensor, left: tl.tensor, WIDE: tl.constexpr) -> tl.tuple:
    """The cells of a unit. If the source is this rank's own memory, the first two are the unit."""
    is_awaited = is_wire & (left > 0)
    if WIDE:
        lower = memory.read_unit(address, left > 0)
    else:
        cells = memory.read_unit(address, is_awaited)
        own = places.load(address, tl.where(is_wire, 0, left), False)
        lower = cells[0] | own[0], cells[1] | own[1]
    return lower, memory.read_unit(address + _HALF, is_awaited)


@triton.jit
def decode(cells: tl.tuple, number: tl.tensor) -> tl.tuple:
    """The unit, and whether it is that of another message."""
    lower, upper = cells
    unit: tl.tuple = ()
    differs = tl.zeros(lower[0].shape, tl.int32)
    for k in tl.static_range(2):
        unit += (tl.where(number != 0, upper[k] << 32 | lower[k] & 0xFFFFFFFF, lower[k]),)
        differs |= (lower[k] >> 32).to(tl.int32) ^ number | (upper[k] >> 32).to(tl.int32) ^ number
    # A wire's number is negative. Of comparisons, the compiler would make three times the code.
    return unit, (differs | -differs) & number < 0
