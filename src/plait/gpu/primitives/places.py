"""Which bytes of a chunk a block moves in a turn, and loading and storing them as units.

`left` is how many bytes the slice has from a unit's address on.
"""

import triton
import triton.language as tl

from plait.gpu.primitives import memory


@triton.jit
def cut(length: tl.tensor, parts: tl.tensor, multiple: tl.tensor, longest: tl.tensor) -> tl.tuple:
    """The lengths of a block's chunks and slices, as `Launch.cut` finds them on the host."""
    channels = memory.opaque(tl.num_programs(0).to(tl.int64)).to(tl.int32)
    chunk = (length + parts - 1) // parts + (multiple - 1) & -multiple
    lines = tl.minimum(chunk, channels * longest).to(tl.int32) + 127 >> 7
    return chunk, (lines + channels - 1) // channels << 7


@triton.jit
def span(
    length: tl.tensor, chunk: tl.tensor, room: tl.tensor, part: tl.tensor, index: tl.tensor
) -> tl.tuple:
    """The offset in its block and the length of a part's slice, which has up to `room` bytes."""
    done = index.to(tl.int64) * room
    at = part * chunk + done
    return at, tl.maximum(tl.minimum(tl.minimum(chunk - done, length - at), room), 0).to(tl.int32)


@triton.jit
def _straddle(lower: tl.tensor, upper: tl.tensor, skew: tl.tensor) -> tl.tensor:
    """The word that starts `skew` bytes into `lower`. No shift may be by 64."""
    low = lower.to(tl.uint64) >> (8 * skew).to(tl.uint64)
    return low.to(tl.int64) | upper << 1 << 63 - 8 * skew


@triton.jit
def _load_anywhere(address: tl.tensor, left: tl.tensor) -> tl.tuple:
    """From the aligned words that hold it. One with no byte of the array is not read."""
    skew, first = address.to(tl.int32) & 7, address & -8
    reach = tl.where(left > 0, skew + tl.minimum(left, 16), 0)
    a, b = memory.load(first, reach > 0, 8), memory.load(first + 8, reach > 8, 8)
    return _straddle(a, b, skew), _straddle(b, memory.load(first + 16, reach > 16, 8), skew)


@triton.jit
def trim(unit: tl.tuple, left: tl.tensor) -> tl.tuple:
    """With zeros past the end, where a load may have given anything."""
    trimmed: tl.tuple = ()
    left = memory.opaque(left.to(tl.int64)).to(tl.int32)
    for k in tl.static_range(2):
        bits = (8 * tl.maximum(left - 8 * k, 0)).to(tl.int64)
        trimmed += (tl.where(bits < 64, unit[k] & (1 << (bits & 63)) - 1, unit[k]),)
    return trimmed


@triton.jit
def _store_pieces(
    address: tl.tensor, unit: tl.tuple, count: tl.tensor, BYTES: tl.constexpr
) -> None:
    # A GPU runs these masked off sooner than it could ask. The interpreter is the other way round.
    if memory.backend() != "interpreter" or tl.max(count) > 0:
        for k in tl.static_range(0, 16, BYTES):
            memory.store(address + k, unit[k // 8] >> 8 * (k % 8), k < count, BYTES)


@triton.jit
def _store_anywhere(address: tl.tensor, unit: tl.tuple, left: tl.tensor) -> None:
    """In the widest pieces that its address and the array's end allow."""
    count = tl.minimum(left, 16)
    misfit = address.to(tl.int32) | count | 8
    # Or else the pieces would be cut before the loop over targets, and each hold a register.
    unit = tl.where(count > 0, unit[0], 0), tl.where(count > 0, unit[1], 0)
    for power in tl.static_range(4):
        _store_pieces(address, unit, tl.where(misfit & -misfit == 1 << power, count, 0), 1 << power)


@triton.jit
def load(address: tl.tensor, left: tl.tensor, is_wide: tl.tensor) -> tl.tuple:
    """With `is_wide`, which may be a constant, the address and `left` are multiples of 16."""
    if is_wide:  # noqa: SIM108  (Triton's conditional expressions take no tuples.)
        unit = memory.load_unit(address, left > 0)
    else:
        unit = _load_anywhere(address, left)
    return unit


@triton.jit
def store(address: tl.tensor, unit: tl.tuple, left: tl.tensor, is_wide: tl.tensor) -> None:
    if is_wide:
        memory.store_unit(address, unit, left > 0)
    else:
        _store_anywhere(address, unit, left)
