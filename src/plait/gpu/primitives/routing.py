"""The all-to-alls whose counts are on the device. native/engine/routing.h has the same rules.

`prepare` checks the counts and writes the call's table, the plan's kernel takes its lengths from
that and from its peers, and after a combine with indices `add_rows` puts the rows in their places.
"""

import triton
import triton.language as tl

from plait.gpu import layout
from plait.gpu.primitives import arithmetic, batches, memory, places, wires

_RANKS = tl.constexpr(layout.MAX_RANKS)
_STARTS_0, _STARTS_1 = map(tl.constexpr, layout.STARTS)
_LENGTHS_0, _LENGTHS_1 = map(tl.constexpr, layout.LENGTHS)
_COUNTS, _ERROR_CODES = tl.constexpr(layout.COUNTS), tl.constexpr(layout.ERROR_CODES)
_OWN_ERROR, _ANY_ERROR = tl.constexpr(layout.OWN_ERROR), tl.constexpr(layout.ANY_ERROR)
_ROWS, _ROW_BYTES = tl.constexpr(layout.TOTAL_ROWS), tl.constexpr(layout.ROW_BYTES)
_TO_HEAR = tl.constexpr(layout.TO_HEAR)

_STATED = tl.constexpr(8 - layout.LINE)  # From a message's payload.
_ERROR_SHIFT = tl.constexpr(56)  # An error code stands in the top byte of a stated length.
_INDICES_AT_ONCE = tl.constexpr(4096)
_ROW_UNITS = tl.constexpr(512)


@triton.jit
def entry(table: tl.tensor, offset: tl.constexpr) -> tl.tensor:
    return tl.load(memory.word_at(table + offset))


@triton.jit
def _error_code_of(counts: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    return tl.where(tl.min(counts) < 0, 1, tl.where(tl.max(counts) > capacity, 2, 0))


@triton.jit
def prepare(
    stamp: tl.tensor,
    table: tl.tensor,
    status: tl.tensor,
    rank: tl.tensor,
    ranks: tl.tensor,
    combines: tl.tensor,
    send_counts: tl.tensor,
    recv_counts: tl.tensor,
    indices: tl.tensor,
    room: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    row_bytes: tl.tensor,
) -> None:
    """`room` is the number of indices, or without any of the packed side's `rows`."""
    peers, is_combine = tl.arange(0, _RANKS), combines != 0
    sent = tl.load(memory.word_at(send_counts) + peers, peers < ranks, 0)
    received = tl.load(memory.word_at(recv_counts) + peers, peers < ranks * combines, 0)
    received = tl.where(peers == tl.where(is_combine, -1, rank), sent, received)
    packed = tl.where(is_combine, received, sent)
    total = tl.sum(packed)

    code = _error_code_of(sent, capacity)
    code = tl.where(code == 0, _error_code_of(received, capacity), code)
    differs = tl.sum(tl.where(peers == rank, sent - received, 0)) != 0
    code = tl.where((code == 0) & differs, 5, code)
    code = tl.where((code == 0) & (total > room), 3, code)
    for first in range(0, tl.where((code == 0) & (indices != 0), total, 0), _INDICES_AT_ONCE):
        positions = first + tl.arange(0, _INDICES_AT_ONCE)
        found = tl.load(memory.word_at(indices) + positions, positions < total, 0)
        code = tl.where((tl.min(found) < 0) | (tl.max(found) >= rows), 4, code)

    kept = (code == 0).to(tl.int64)
    dense, padded = (tl.cumsum(packed) - packed) * kept, peers * capacity
    words = memory.word_at(table) + peers
    tl.store(words + _STARTS_0 // 8, tl.where(is_combine, padded, dense) * row_bytes)
    tl.store(words + _STARTS_1 // 8, tl.where(is_combine, dense, padded) * row_bytes)
    tl.store(words + _LENGTHS_0 // 8, sent * kept * row_bytes)
    tl.store(words + _LENGTHS_1 // 8, received * kept * row_bytes)
    tl.store(words + _COUNTS // 8, received * kept)
    tl.store(memory.word_at(table + _OWN_ERROR), code)
    tl.store(memory.word_at(table + _ANY_ERROR), code)
    tl.store(memory.word_at(table + _ROWS), total * kept)
    tl.store(memory.word_at(table + _ROW_BYTES), row_bytes)
    tl.store(memory.word_at(table + _TO_HEAR), ~is_combine | (code != 0))
    if code != 0:
        memory.signal_once(status + _ERROR_CODES + 8 * rank, stamp >> 32 << 32 | code)


@triton.jit
def extents(table: tl.tensor, which: tl.tensor, block: tl.tensor) -> tl.tuple:
    """Lengths and starts. The input's blocks are numbered first, and then the output's."""
    everywhere = which >= 0
    lengths = memory.read(table + _LENGTHS_0 + 8 * which, everywhere)
    return lengths, memory.load(table + _STARTS_0 + 8 * block, everywhere, 8)


@triton.jit
def state(table: tl.tensor, messages: wires.Messages, mask: tl.tensor, length: tl.tensor) -> None:
    """Beside the flag, and like the payload before the fence."""
    stated = length | entry(table, _OWN_ERROR) << _ERROR_SHIFT
    memory.store(messages.payload + _STATED, stated, mask, 8)


@triton.jit
def hear(
    call: tl.tuple,
    progress: tl.tuple,
    table: tl.tensor,
    operands: tl.tensor,
    ends: wires.Ends,
    inboxes: tl.tuple,
) -> tl.tuple:
    """Enter the lengths of the peers' blocks, from their first messages on this channel.

    Every channel hears and writes the same, in no order. It also returns which messages are of
    another call, since they have not the length that this one knows them to have.
    """
    hears = ends.leads & ends.incoming
    messages = wires.next_messages(ends, inboxes, wires.digest(call, call[0] * 0), False)[0]
    ok = wires.wait(call, progress, ends, messages, hears, 0, False)[0]
    hears &= ok
    length_at = table + _LENGTHS_0 + 8 * batches.field(operands, batches.LENGTH)
    stated = memory.load(messages.payload + _STATED, hears, 8)
    expected = memory.read(length_at, hears)
    code = stated >> _ERROR_SHIFT
    memory.signal(call[1] + _ERROR_CODES + 8 * ends.peer, call[0] >> 32 << 32 | code, code != 0)
    memory.signal(table + _ANY_ERROR + code * 0, code, code != 0)
    is_foreign = (code == 0) & (entry(table, _TO_HEAR) == 0) & (stated != expected)
    hears &= ~is_foreign
    memory.signal(length_at, tl.where(code == 0, stated, 0), hears)
    count = kept(table, stated) // entry(table, _ROW_BYTES)
    memory.signal(table + _COUNTS + 8 * ends.peer, count, hears & (code == 0))
    memory.barrier()
    return ok, is_foreign


@triton.jit
def kept(table: tl.tensor, n: tl.tensor) -> tl.tensor:
    """A rank whose own routing is wrong takes its peers' messages, but writes none of them."""
    return tl.where(entry(table, _OWN_ERROR) == 0, n, 0)


@triton.jit
def poison_counts(table: tl.tensor, ok: tl.tensor) -> None:
    tl.store(memory.word_at(table + _COUNTS) + tl.arange(0, _RANKS), -1, ~ok)


@triton.jit
def _continues(
    targets: tl.tensor,
    origins: tl.tensor,
    k: tl.tensor,
    count: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
) -> tl.tensor:
    target = tl.load(memory.word_at(targets) + k, k < count, -1)
    return (target == row) & (tl.load(memory.word_at(origins) + k, k < count, 0) < rows)


@triton.jit
def add_rows(
    table: tl.tensor,
    returned: tl.tensor,
    out: tl.tensor,
    targets: tl.tensor,
    origins: tl.tensor,
    count: tl.tensor,
    TYPE: tl.constexpr,
    OP: tl.constexpr,
) -> None:
    """`targets` are the indices, sorted stably, and `origins` are where they stood.

    There is a block for each, and the first of those with one target adds all their rows in order.
    """
    first, rows = tl.program_id(0).to(tl.int64), entry(table, _ROWS)
    row, row_bytes = entry(targets + 8 * first, 0), entry(table, _ROW_BYTES)
    leads = tl.load(memory.word_at(targets) + first - 1, first > 0, -1) != row
    if leads & (entry(origins + 8 * first, 0) < rows) & (entry(table, _ANY_ERROR) == 0):
        for done in range(0, row_bytes, 16 * _ROW_UNITS):
            at = done + 16 * tl.arange(0, _ROW_UNITS)
            left = tl.minimum(row_bytes - at, 16).to(tl.int32)
            unit = places.load(
                returned + entry(origins + 8 * first, 0) * row_bytes + at, left, False
            )
            total, k = arithmetic.unpack(unit, TYPE), first + 1
            while _continues(targets, origins, k, count, row, rows):
                source = returned + entry(origins + 8 * k, 0) * row_bytes + at
                term = arithmetic.unpack(places.load(source, left, False), TYPE)
                total = arithmetic.fold(total, term, False, OP)
                k += 1
            if k > first + 1:
                unit = arithmetic.pack(total, TYPE)
            places.store(out + row * row_bytes + at, unit, left, False)
