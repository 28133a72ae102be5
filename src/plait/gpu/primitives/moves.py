"""The loops that move a batch's data: each row reduces its sources and stores to its targets.

A loop is *wide* if it accesses whole units, which needs a batch's addresses to be aligned. What is
left goes through one that takes any address and length.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.gpu import layout
from plait.gpu.primitives import arithmetic, batches, codec, ll, memory, places, waits

_ACCESS = tl.constexpr(layout.ROW_ACCESS_BYTES)
_RAGGED, _MISALIGNED = tl.constexpr(1 << 28), tl.constexpr(1 << 29)  # Longer than any slice.


class Move(NamedTuple):
    header: tl.tensor
    addresses: tl.tensor  # Of each operand's slice.
    numbers: tl.tensor  # For `ll`: of each wire's message,
    peers: tl.tensor  # and its peer.
    slice_bytes: tl.tensor


@triton.jit
def share(operands: tl.tensor, n: tl.tensor, column: tl.tensor) -> tl.tuple:
    """Where each row's share of that column's slice begins and ends."""
    fraction = batches.field(operands, batches.FRACTION)
    last = tl.maximum(n - 1, 0).to(tl.uint32) // _ACCESS
    each = (last * fraction // batches.WHOLE + 1).to(tl.int32) * _ACCESS
    begin = batches.field(operands, batches.SHARE) * each
    end = tl.maximum(tl.minimum(begin + each, n), begin)
    return batches.pick(begin, column), batches.pick(end, column)


@triton.jit
def shape(is_misaligned: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Each row's length, unless something else decides which loops the batch needs."""
    return tl.where(is_misaligned, _MISALIGNED, tl.where(end & 15 != 0, _RAGGED, end - begin))


@triton.jit
def wide_part(worst: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tuple:
    """Where the wide part of each row ends, and bounds on any row's bytes in it and after it.

    `worst` is the block's largest `shape`.
    """
    middle, longest, rest = end, worst, worst * 0
    if worst >= _RAGGED:
        longest = batches.largest_of_block(end - begin)
        if worst == _MISALIGNED:  # The other rows would only wait for that one.
            middle, longest, rest = begin, rest, longest
        else:  # The loops meet at the edge of a scale block.
            middle, rest = tl.where(end & 15 != 0, end & -_ACCESS, end), rest + _ACCESS
    return middle, longest, rest


class Window(NamedTuple):
    """The units of one round of a loop."""

    start: tl.tensor  # The offset in the slice of each thread's first,
    strides: tl.tensor  # and how far its others are from that.
    left: tl.tensor  # The row's bytes from each on.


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
def _store(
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
    start, stop = _sources(move)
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
    start, stop = _sources(move)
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
def _convert(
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
    first, stop = _sources(move)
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
    result = arithmetic.pack(total, TYPE)
    for column in range(stop, _targets(move)[1]):
        if batches.is_quantized(header, column):
            start = batches.pick(move.addresses, column)
            present = mask & (start != 0)
            codec.store(start, offset, vector, present, move.slice_bytes, TYPE, PRECISION)
        else:
            _store(move, column, window, result, is_wide, False)


@triton.jit
def _window(start: tl.tensor, end: tl.tensor, ACCESSES: tl.constexpr, WIDE: tl.constexpr) -> Window:
    strides = tl.arange(0, ACCESSES)[:, None, None] * _ACCESS
    # Whole units need only a mask, where a count would take a register for each access.
    left = tl.where(end - start > strides, 16, 0) if WIDE else end - start - strides
    return Window(start, strides.to(tl.int64), left)


@triton.jit
def _sources(move: Move) -> tl.tuple:
    """Their columns, as the bounds of a range."""
    return batches.field(move.header, batches.FIRST), _targets(move)[0]


@triton.jit
def _targets(move: Move) -> tl.tuple:
    return batches.field(move.header, batches.FIRST_TARGET), batches.field(move.header, batches.END)


@triton.jit
def _rounds(
    move: Move,
    start: tl.tensor,
    end: tl.tensor,
    longest: tl.tensor,
    WIDE: tl.constexpr,
    ACCESSES: tl.constexpr,
    AHEAD: tl.constexpr,
    LL: tl.constexpr,
    TYPE: tl.constexpr,
    OP: tl.constexpr,
) -> tl.tuple:
    """How far each thread has come. One whose cells are late stays, and says in which column."""
    first, last = _targets(move)
    late = tl.zeros(start.shape, tl.int32)
    for _ in range(0, longest, ACCESSES * _ACCESS):
        window = _window(start, end, ACCESSES, WIDE)
        if OP == "copy":
            loaded = _load(move, first - 1, window, window.left, WIDE, LL)
            unit, missing = _receive(first - 1, loaded, _none_late(window), LL)
        else:
            if WIDE:
                total, missing = _reduce_ahead(move, window, AHEAD, LL, TYPE, OP)
            else:
                total, missing = _reduce(move, window, LL, TYPE, OP)
            unit = arithmetic.pack(_finish(move.header, total, TYPE, OP), TYPE)
        if LL:
            late = tl.max(tl.where(window.left > 0, missing, 0), 0, keep_dims=True)
            window = Window(start, window.strides, tl.where(late == 0, window.left, 0))
        for column in range(first, last):
            _store(move, column, window, unit, WIDE, LL)
        start += tl.where(late == 0, ACCESSES * _ACCESS, 0)
    return start, late


@triton.jit
def run(
    ok: tl.tensor,
    call: tl.tuple,
    progress: tl.tuple,
    move: Move,
    begin: tl.tensor,
    end: tl.tensor,
    longest: tl.tensor,
    WIDE: tl.constexpr,
    ACCESSES: tl.constexpr,
    AHEAD: tl.constexpr,
    LL: tl.constexpr,
    TYPE: tl.constexpr,
    OP: tl.constexpr,
) -> tl.tensor:
    """Move each row's bytes from `begin` to `end`, of which none has more than `longest`.

    `OP` may also be "copy". In `ll` a flag may overtake its cells, so it goes round
    until every thread has had its own.
    """
    start = begin + 16 * batches.columns()
    if LL:
        spins = progress[0] * 0
        while ok & (longest > 0):
            start, late = _rounds(move, start, end, longest, WIDE, ACCESSES, AHEAD, LL, TYPE, OP)
            longest *= 0
            if batches.field(move.header, batches.RECEIVES) != 0:
                longest = batches.largest_of_block(end - start)
            if longest > 0:
                culprits = tl.where(late != 0, batches.pick(move.peers, late - 1) + 1, 0)
                culprit = batches.largest_of_block(culprits)
                if culprit != 0:
                    ok, spins = waits.spin(call, progress, culprit, spins)
        waits.end_wait(call, spins)
    else:
        _rounds(move, start, end, longest, WIDE, ACCESSES, AHEAD, LL, TYPE, OP)
    return ok


@triton.jit
def convert(
    move: Move,
    begin: tl.tensor,
    end: tl.tensor,
    longest: tl.tensor,
    is_wide: tl.tensor,
    ACCESSES: tl.constexpr,
    TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    """As `run`, with a precision. Its code is long, so `is_wide` is better no constant."""
    for done in range(0, longest, ACCESSES * _ACCESS):
        window = _window(begin + done + 16 * batches.columns(), end, ACCESSES, False)
        _convert(move, window, is_wide, TYPE, PRECISION, ADDS)


@triton.jit
def poison(
    move: Move, operands: tl.tensor, begin: tl.tensor, end: tl.tensor, longest: tl.tensor
) -> None:
    """Set every bit of a failed call's result, so that what runs after it meets NaNs.

    In place, a chunk that is only copied from the input is that input, and stays.
    """
    addresses, kinds = move.addresses, batches.field(operands, batches.KIND)
    first, stop = _sources(move)
    is_copied = (kinds == batches.INPUT) & (stop == first + 1)
    kept = batches.pick(tl.where(is_copied, addresses, 0), first)
    offsets = begin + batches.columns()
    for column in range(stop, _targets(move)[1]):
        address = batches.pick(tl.where(kinds == batches.OUTPUT, addresses, 0), column)
        limit = tl.where((address != 0) & (address != kept), end, 0)
        for done in range(0, longest, batches.COLUMNS):
            ones = tl.full(address.shape, -1, tl.int64)
            memory.store(address + done + offsets, ones, done + offsets < limit, 1)
