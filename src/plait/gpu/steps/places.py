"""Which bytes of a chunk a block moves in a turn, and loading and storing them as words.

A `cut` is a block's channel, the number of channels, the schedule's parts, the multiple that a
chunk's length is rounded up to, and the longest slice. Bytes past a slice's end load as zero.
"""

import triton
import triton.language as tl

from plait.gpu.steps import memory


@triton.jit
def span(cut: tl.tuple, length: tl.tensor, PART: tl.constexpr, turn: tl.tensor) -> tl.tuple:
    """The offset in its block and the length of a slice. Chunks are the same as the engine's."""
    channel, channels, parts, unit, longest = cut
    chunk = tl.cdiv(tl.cdiv(length, parts), unit) * unit
    start = tl.minimum(length, PART * chunk)
    extent = tl.minimum(chunk, length - start)
    # Slices are whole lines, and so whole tiles.
    room = tl.cdiv(tl.minimum(chunk, channels * longest).to(tl.int32), channels * 128) * 128
    done = tl.minimum(extent, (turn * channels + channel).to(tl.int64) * room)
    return start + done, tl.minimum(extent - done, room).to(tl.int32)


@triton.jit
def load_padded(address: tl.tensor, n: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """From a slot or scratch, which are aligned and have room for the whole last word."""
    index = tl.arange(0, WORDS)
    return tl.load(memory.word_at(address) + index, index * 8 < n, 0)


@triton.jit
def store_padded(address: tl.tensor, words: tl.tensor, n: tl.tensor) -> None:
    index = tl.arange(0, words.shape[0])
    tl.store(memory.word_at(address) + index, words, index * 8 < n)


@triton.jit
def _load_pieces(
    address: tl.tensor, n: tl.tensor, WORDS: tl.constexpr, PIECE: tl.constexpr
) -> tl.tensor:
    words, offsets = tl.zeros((WORDS,), tl.int64), tl.arange(0, WORDS) * 8
    for first in tl.range(0, 8, PIECE.itemsize, loop_unroll_factor=2):
        pieces = (address + first + offsets).to(tl.pointer_type(PIECE))
        words |= tl.load(pieces, first + offsets < n, 0).to(tl.int64) << 8 * first
    return words


@triton.jit
def _store_pieces(address: tl.tensor, words: tl.tensor, n: tl.tensor, PIECE: tl.constexpr) -> None:
    offsets = tl.arange(0, words.shape[0]) * 8
    for first in tl.range(0, 8, PIECE.itemsize, loop_unroll_factor=2):
        pieces = (address + first + offsets).to(tl.pointer_type(PIECE))
        tl.store(pieces, (words >> 8 * first).to(PIECE), first + offsets < n)


@triton.jit
def load(address: tl.tensor, n: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """From the caller's array, which may start and end anywhere."""
    misfit = address.to(tl.int32) | tl.minimum(n, 8 * WORDS)
    if misfit & 7 == 0:
        words = load_padded(address, n, WORDS)
    elif misfit & 3 == 0:
        words = _load_pieces(address, n, WORDS, tl.uint32)
    else:
        words = _load_pieces(address, n, WORDS, tl.uint8)
    return words


@triton.jit
def store(address: tl.tensor, words: tl.tensor, n: tl.tensor) -> None:
    misfit = address.to(tl.int32) | tl.minimum(n, 8 * words.shape[0])
    if misfit & 7 == 0:
        store_padded(address, words, n)
    elif misfit & 3 == 0:
        _store_pieces(address, words, n, tl.uint32)
    else:
        _store_pieces(address, words, n, tl.uint8)


@triton.jit
def spoil(
    block: tl.tensor, cut: tl.tuple, length: tl.tensor, PART: tl.constexpr, turns: tl.tensor
) -> None:
    """Set every bit of a failed call's result, so that what runs after it meets NaNs."""
    offsets = tl.arange(0, 4096)
    for turn in range(turns):
        at, n = span(cut, length, PART, turn + turns * 0)
        for k in range(0, n, 4096):
            tl.store((block + at + k + offsets).to(tl.pointer_type(tl.int8)), -1, k + offsets < n)
