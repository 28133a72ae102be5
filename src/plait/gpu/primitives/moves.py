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
_RAGGED, _MISALIGNED = tl.constexpr(1 << 29), tl.constexpr(1 << 30)  # Longer than any slice.


class Move(NamedTuple):
    header: tl.tensor
    addresses: tl.tensor  # Of each operand's slice.
    numbers: tl.tensor  # For `ll`: the number of a wire's message,
    peers: tl.tensor  # and its peer plus one.
    slice_bytes: tl.tensor


@triton.jit
def share(operands: tl.tensor, n: tl.tensor) -> tl.tuple:
    """Where each row's share of its step's slice begins and ends."""
    fraction = batches.field(operands, batches.FRACTION)
    each = ((tl.maximum(n - 1, 0) // _ACCESS) * fraction // batches.WHOLE + 1) * _ACCESS
    begin = batches.field(operands, batches.SHARE) * each
    return batches.pick(begin, 0), batches.pick(tl.maximum(tl.minimum(begin + each, n), begin), 0)


@triton.jit
def wide_part(addresses: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tuple:
    """Where the wide part of each row ends, and bounds on any row's bytes in it and after it."""
    is_misaligned, is_ragged = addresses.to(tl.int32) & 15 != 0, end & 15 != 0
    worst = batches.largest_of_block(
        tl.where(is_misaligned, _MISALIGNED, tl.where(is_ragged, _RAGGED, end - begin))
    )
    middle, longest, rest = end, worst, worst * 0
    if worst >= _RAGGED:
        longest = batches.largest_of_block(end - begin)
        if worst == _MISALIGNED:  # The other rows would only wait for that one.
            middle, longest, rest = begin, rest, longest
        else:  # The loops meet at the edge of a scale block.
            middle, rest = tl.where(is_ragged, end & -_ACCESS, end), rest + _ACCESS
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
    address = batches.pick(move.addresses, column) + window.start + window.strides
    if LL:
        return ll.load(address, batches.pick(move.peers, column) != 0, left, is_wide)
    else:
        return places.load(address, left, is_wide)


@triton.jit
def _receive(
    move: Move, column: tl.tensor, window: Window, loaded: tl.tuple, LL: tl.constexpr
) -> tl.tuple:
    """A source's units, and for each the peer that it has yet to come from, plus one."""
    if LL:
        peer = batches.pick(move.peers, column)
        unit, is_stale = ll.decode(loaded, batches.pick(move.numbers, column), peer != 0)
        return unit, tl.where(is_stale & (window.left > 0), peer, 0)
    else:
        return loaded, tl.zeros(window.left.shape, tl.int32)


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
    address, left = first + window.start + window.strides, tl.where(first != 0, window.left, 0)
    if LL:
        is_wire = batches.pick(move.peers, column) != 0
        ll.send(address, batches.pick(move.numbers, column), unit, is_wire & (left > 0))
        left = tl.where(is_wire, 0, left)
    places.store(address, unit, left, is_wide)


@triton.jit
def _no_unit(window: Window) -> tl.tuple:
    return tl.zeros(window.left.shape, tl.int64), tl.zeros(window.left.shape, tl.int64)


@triton.jit
def _finish(header: tl.tensor, total: tl.tuple, TYPE: tl.constexpr, OP: tl.constexpr) -> tl.tuple:
    if OP == "sum" and TYPE.is_floating():
        divisor = batches.field(header, batches.DIVISOR)
        if divisor > 1:
            total = arithmetic.divide(total, divisor)
    return total


@triton.jit
def _reduce(
    move: Move,
    window: Window,
    is_wide: tl.tensor,
    AT_ONCE: tl.constexpr,
    LL: tl.constexpr,
    TYPE: tl.constexpr,
    OP: tl.constexpr,
) -> tl.tuple:
    """As `_receive`, of all sources in their order. `AT_ONCE` are loaded before any is used.

    A single source keeps its value, and as float32 all its bits, so this can also copy any type.
    """
    sources = batches.field(move.header, batches.SOURCES)
    total, late = arithmetic.unpack(_no_unit(window), TYPE), tl.zeros(window.left.shape, tl.int32)
    for first in range(0, sources, AT_ONCE):
        loaded: tl.tuple = ()
        for k in tl.static_range(AT_ONCE):
            left = window.left if k == 0 else tl.where(first + k < sources, window.left, 0)
            loaded += (_load(move, first + k, window, left, is_wide, LL),)
        for k in tl.static_range(AT_ONCE):
            if k == 0 or first + k < sources:
                unit, missing = _receive(move, first + k, window, loaded[k], LL)
                late = tl.maximum(late, missing)
                values = arithmetic.unpack(unit, TYPE)
                total = arithmetic.fold(total, values, k == 0 and first == 0, OP)
    return arithmetic.pack(_finish(move.header, total, TYPE, OP), TYPE), late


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
    sources = batches.field(header, batches.SOURCES) if ADDS else tl.full((), 1, tl.int32)
    total = arithmetic.unpack(_no_unit(window), TYPE)
    for column in range(sources):
        if batches.is_quantized(header, column):
            start = batches.pick(move.addresses, column)
            source = codec.load(start, offset, mask, move.slice_bytes, TYPE, PRECISION)
            values = codec.dequantize(source, TYPE, PRECISION)
        else:
            unit = _load(move, column, window, window.left, is_wide, False)
            if not is_wide:  # What follows the array must not count for a scale.
                unit = places.trim(unit, window.left)
            values = arithmetic.unpack(unit, TYPE)
        total = arithmetic.fold(total, values, column == 0, "sum")
    if ADDS:
        total = _finish(header, total, TYPE, "sum")
    if batches.field(header, batches.QUANTIZES) != 0:
        vector = codec.quantize(total, TYPE, PRECISION)
        total = codec.dequantize(vector, TYPE, PRECISION)
    else:  # A quantized value is passed on as it came. Loading it again saves registers.
        start, forwards = batches.pick(move.addresses, 0), batches.is_quantized(header, sources * 0)
        vector = codec.load(start, offset, mask & forwards, move.slice_bytes, TYPE, PRECISION)
    result = arithmetic.pack(total, TYPE)
    for column in range(sources, _targets(move)[1]):
        if batches.is_quantized(header, column):
            start = batches.pick(move.addresses, column)
            present = mask & (start != 0)
            codec.store(start, offset, vector, present, move.slice_bytes, TYPE, PRECISION)
        else:
            _store(move, column, window, result, is_wide, False)


@triton.jit
def _window(start: tl.tensor, end: tl.tensor, ACCESSES: tl.constexpr) -> Window:
    strides = tl.arange(0, ACCESSES)[:, None, None] * _ACCESS
    start += 16 * batches.columns()
    return Window(start, strides.to(tl.int64), end - start - strides)


@triton.jit
def _targets(move: Move) -> tl.tuple:
    """The columns of the targets, as the bounds of a range."""
    sources = batches.field(move.header, batches.SOURCES)
    return sources, sources + batches.field(move.header, batches.TARGETS)


@triton.jit
def copy(
    move: Move,
    begin: tl.tensor,
    end: tl.tensor,
    longest: tl.tensor,
    is_wide: tl.tensor,
    ACCESSES: tl.constexpr,
) -> None:
    """Each row's bytes from `begin` to `end`, of which none has more than `longest`."""
    first, last = _targets(move)
    for done in range(0, longest, ACCESSES * _ACCESS):
        window = _window(begin + done, end, ACCESSES)
        unit = _load(move, 0, window, window.left, is_wide, False)
        for column in range(first, last):
            _store(move, column, window, unit, is_wide, False)


@triton.jit
def reduce(
    ok: tl.tensor,
    call: tl.tuple,
    progress: tl.tuple,
    move: Move,
    begin: tl.tensor,
    end: tl.tensor,
    longest: tl.tensor,
    is_wide: tl.tensor,
    ACCESSES: tl.constexpr,
    AT_ONCE: tl.constexpr,
    LL: tl.constexpr,
    TYPE: tl.constexpr,
    OP: tl.constexpr,
) -> tl.tensor:
    """As `copy`, from any number of sources. In `ll` it waits for their cells."""
    first, last = _targets(move)
    for done in range(0, longest, ACCESSES * _ACCESS):
        window = _window(begin + done, end, ACCESSES)
        if LL:
            unit, spins, is_late = _no_unit(window), progress[0] * 0, ok
            while ok & is_late:
                unit, late = _reduce(move, window, is_wide, AT_ONCE, LL, TYPE, OP)
                culprit = batches.largest_of_block(tl.max(late, 0, keep_dims=True))
                is_late = culprit != 0
                if is_late:
                    ok, spins = waits.spin(call, progress, culprit, spins)
            waits.end_wait(call, spins)
        else:
            unit, _ = _reduce(move, window, is_wide, AT_ONCE, LL, TYPE, OP)
        for column in range(first, tl.where(ok, last, 0) if LL else last):
            _store(move, column, window, unit, is_wide, LL)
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
    """As `reduce`, with a precision. Its code is long, so `is_wide` is better no constant."""
    for done in range(0, longest, ACCESSES * _ACCESS):
        _convert(move, _window(begin + done, end, ACCESSES), is_wide, TYPE, PRECISION, ADDS)


@triton.jit
def poison(
    move: Move, operands: tl.tensor, begin: tl.tensor, end: tl.tensor, longest: tl.tensor
) -> None:
    """Set every bit of a failed call's result, so that what runs after it meets NaNs.

    In place, a chunk that is only copied from the input is that input, and stays.
    """
    header, addresses = move.header, move.addresses
    sources, kinds = batches.field(header, batches.SOURCES), batches.field(operands, batches.KIND)
    kept = batches.pick(tl.where((kinds == batches.INPUT) & (sources == 1), addresses, 0), 0)
    offsets = begin + batches.columns()
    for column in range(sources, _targets(move)[1]):
        address = batches.pick(tl.where(kinds == batches.OUTPUT, addresses, 0), column)
        limit = tl.where((address != 0) & (address != kept), end, 0)
        for done in range(0, longest, batches.COLUMNS):
            ones = tl.full(address.shape, -1, tl.int64)
            memory.store(address + done + offsets, ones, done + offsets < limit, 1)
