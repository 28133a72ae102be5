"""One round of a batch's loop: each row reduces some units of its sources, and stores them."""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.gpu import layout
from plait.gpu.primitives import arithmetic, batches, codec, ll, places

ACCESS = tl.constexpr(layout.ROW_ACCESS_BYTES)


class Move(NamedTuple):
    header: tl.tensor
    addresses: tl.tensor  # Of each operand's slice.
    numbers: tl.tensor  # For `ll`: of each wire's message,
    peers: tl.tensor  # and its peer.
    slice_bytes: tl.tensor


class Window(NamedTuple):
    """The units of one round of a loop."""

    start: tl.tensor  # The offset in the slice of each thread's first,
    strides: tl.tensor  # and how far its others are from that.
    left: tl.tensor  # The row's bytes from each on, or of that unit alone.


@triton.jit
def window_at(
    start: tl.tensor, end: tl.tensor, ACCESSES: tl.constexpr, WIDE: tl.constexpr
) -> Window:
    strides = tl.arange(0, ACCESSES)[:, None, None] * ACCESS
    # Whole units need only a mask, where a count would take a register for each access.
    left = tl.where(end - start > strides, 16, 0) if WIDE else end - start - strides
    return Window(start, strides.to(tl.int64), left)


@triton.jit
def sources(move: Move) -> tl.tuple:
    """Their columns, as the bounds of a range."""
    return batches.field(move.header, batches.FIRST), targets(move)[0]


@triton.jit
def targets(move: Move) -> tl.tuple:
    return batches.field(move.header, batches.FIRST_TARGET), batches.field(move.header, batches.END)


@triton.jit
def _load(
    move: Move,
    column: tl.tensor,
    window: Window,
    left: tl.tensor,
    is_wide: tl.tensor,
    LL: tl.constexpr,
) -> tl.tuple:
    """Start loading a source. Nothing waits for that before `_receive`."""
    address = batches.pick(move.addresses, column) + window.start.to(tl.uint32) + window.strides
    if LL:
        number = batches.pick(move.numbers, column)
        return ll.load(address, number != 0, left, is_wide), number
    else:
        return places.load(address, left, is_wide)


@triton.jit
def _receive(column: tl.tensor, loaded: tl.tuple, late: tl.tensor, LL: tl.constexpr) -> tl.tuple:
    """A source's units, and `late` with the column plus one for each that has yet to come."""
    if LL:
        unit, is_stale = ll.decode(*loaded)
        return unit, tl.where(is_stale, column + 1, late)
    else:
        return loaded, late


@triton.jit
def store(
    move: Move,
    column: tl.tensor,
    window: Window,
    unit: tl.tuple,
    is_wide: tl.tensor,
    LL: tl.constexpr,
) -> None:
    """A row whose step has fewer targets than the batch's others has address zero for the rest."""
    first = batches.pick(move.addresses, column)
    address = first + window.start.to(tl.uint32) + window.strides
    left = tl.where(first != 0, window.left, 0)
    if LL:
        number = batches.pick(move.numbers, column)
        ll.send(address, number, unit, (number != 0) & (left > 0))
        left = tl.where(number != 0, 0, left)
    places.store(address, unit, left, is_wide)


@triton.jit
def _no_unit(window: Window) -> tl.tuple:
    return tl.zeros(window.left.shape, tl.int64), tl.zeros(window.left.shape, tl.int64)


@triton.jit
def _none_late(window: Window) -> tl.tensor:
    return tl.zeros(window.left.shape, tl.int32)


@triton.jit
def _finish(header: tl.tensor, total: tl.tuple, TYPE: tl.constexpr, OP: tl.constexpr) -> tl.tuple:
    if OP == "sum" and TYPE.is_floating():
        divisor = batches.field(header, batches.DIVISOR)
        if divisor > 1:
            total = arithmetic.divide(total, divisor)
    return total


@triton.jit
def _reduce(
    move: Move, window: Window, LL: tl.constexpr, TYPE: tl.constexpr, OP: tl.constexpr
) -> tl.tuple:
    """As `_receive`, of all sources in their order, at any address.

    A single source keeps its value, and as float32 all its bits, so this can also copy any type.
    """
    start, stop = sources(move)
    total, late = arithmetic.unpack(_no_unit(window), TYPE), _none_late(window)
    for column in range(start, stop):
        unit, late = _receive(column, _load(move, column, window, window.left, False, LL), late, LL)
        total = arithmetic.fold(total, arithmetic.unpack(unit, TYPE), column == start, OP)
    return total, late


@triton.jit
def _reduce_ahead(
    move: Move,
    window: Window,
    AHEAD: tl.constexpr,
    LL: tl.constexpr,
    TYPE: tl.constexpr,
    OP: tl.constexpr,
) -> tl.tuple:
    """As `_reduce`, of whole units, with the loads so many sources ahead of the arithmetic."""
    start, stop = sources(move)
    loaded = _load(move, start, window, window.left, True, LL)
    ahead: tl.tuple = ()
    for k in tl.static_range(1, AHEAD + 1):
        left = tl.where(start + k < stop, window.left, 0)
        ahead += (_load(move, start + k, window, left, True, LL),)
    unit, late = _receive(start, loaded, _none_late(window), LL)
    total = arithmetic.unpack(unit, TYPE)
    for first in range(start + 1, stop, AHEAD):
        following: tl.tuple = ()
        for k in tl.static_range(AHEAD):
            column, loaded = first + k, ahead[k]
            if k == 0 or column < stop:
                unit, late = _receive(column, loaded, late, LL)
                total = arithmetic.fold(total, arithmetic.unpack(unit, TYPE), False, OP)
            if column + AHEAD < stop:
                loaded = _load(move, column + AHEAD, window, window.left, True, LL)
            following += (loaded,)
        ahead = following
    return total, late


@triton.jit
def result(
    move: Move,
    window: Window,
    WIDE: tl.constexpr,
    AHEAD: tl.constexpr,
    LL: tl.constexpr,
    TYPE: tl.constexpr,
    OP: tl.constexpr,
) -> tl.tuple:
    """The units to store, and `late` as `_receive` gives it. `OP` may also be "copy"."""
    if OP == "copy":
        column = sources(move)[0]
        loaded = _load(move, column, window, window.left, WIDE, LL)
        return _receive(column, loaded, _none_late(window), LL)
    else:
        if WIDE:
            total, late = _reduce_ahead(move, window, AHEAD, LL, TYPE, OP)
        else:
            total, late = _reduce(move, window, LL, TYPE, OP)
        return arithmetic.pack(_finish(move.header, total, TYPE, OP), TYPE), late


@triton.jit
def convert(
    move: Move,
    window: Window,
    is_wide: tl.tensor,
    TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    """A whole step with a precision, any of whose operands may be quantized.

    Unless it `ADDS`, it has one source, and needs no registers for a sum.
    """
    header, offset, mask = move.header, window.start + window.strides.to(tl.int32), window.left > 0
    first, stop = sources(move)
    total = arithmetic.unpack(_no_unit(window), TYPE)
    for column in range(first, stop if ADDS else first + 1):
        if batches.is_quantized(header, column):
            start = batches.pick(move.addresses, column)
            source = codec.load(start, offset, mask, move.slice_bytes, TYPE, PRECISION)
            values = codec.dequantize(source, TYPE, PRECISION)
        else:
            unit = _load(move, column, window, window.left, is_wide, False)
            if not is_wide:  # What follows the array must not count for a scale.
                unit = places.trim(unit, window.left)
            values = arithmetic.unpack(unit, TYPE)
        total = arithmetic.fold(total, values, column == first, "sum")
    if ADDS:
        total = _finish(header, total, TYPE, "sum")
    if batches.field(header, batches.QUANTIZES) != 0:
        vector = codec.quantize(total, TYPE, PRECISION)
        total = codec.dequantize(vector, TYPE, PRECISION)
    else:  # A quantized value is passed on as it came. Loading it again saves registers.
        start, forwards = batches.pick(move.addresses, first), batches.is_quantized(header, first)
        vector = codec.load(start, offset, mask & forwards, move.slice_bytes, TYPE, PRECISION)
    packed = arithmetic.pack(total, TYPE)
    for column in range(stop, targets(move)[1]):
        if batches.is_quantized(header, column):
            start = batches.pick(move.addresses, column)
            present = mask & (start != 0)
            codec.store(start, offset, vector, present, move.slice_bytes, TYPE, PRECISION)
        else:
            store(move, column, window, packed, is_wide, False)
