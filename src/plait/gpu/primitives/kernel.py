"""The kernel. It runs any rank's plan from its step table, one batch after another.

The grid is channels by lanes. A channel is a copy of the whole plan with connections and scratch
of its own, so the proof holds for each, and the channels take the slices of a chunk in turns.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.gpu import layout
from plait.gpu.primitives import batches, ll, memory, moves, places, routing, waits, wires

_RANKS, _INBOXES = tl.constexpr(layout.MAX_RANKS), tl.constexpr(layout.INBOXES_BYTES)


class Arrays(NamedTuple):
    input: tl.tensor
    output: tl.tensor
    own: tl.tensor  # This rank's peer memory.
    scratch: tl.tensor  # How far this block's scratch is from the first channel's.


class Lengths(NamedTuple):
    block: tl.tensor  # Of every block, or negative if the call has counts.
    chunk: tl.tensor
    room: tl.tensor  # For a slice.
    counts: tl.tensor  # A column for each block of the input, and then for each of the output.
    cut: tl.tuple  # The other arguments of `places.cut`.


@triton.jit
def _as_columns(values: tl.tuple, ROWS: tl.constexpr) -> tl.tensor:
    columns = batches.columns()
    vector = tl.zeros((1, ROWS, batches.COLUMNS), tl.int64)
    for k in tl.static_range(len(values)):
        vector = tl.where(columns == k, values[k], vector)
    return vector


@triton.jit
def _locate(
    arrays: Arrays, lengths: Lengths, operands: tl.tensor, turn: tl.tensor, ROUTED: tl.constexpr
) -> tl.tuple:
    """For each operand: its step's block's length, its slice's, and its address if no wire's."""
    kind, number = batches.field(operands, batches.KIND), batches.field(operands, batches.NUMBER)
    is_output, which = kind == batches.OUTPUT, batches.field(operands, batches.LENGTH)
    is_array = is_output | (kind == batches.INPUT)
    block = tl.where(is_output, _RANKS, 0) + (number & _RANKS - 1)
    if ROUTED or lengths.block < 0:
        if ROUTED:
            length, start = routing.extents(arrays.own, which, block)
        else:
            starts = tl.cumsum(lengths.counts, 2) - lengths.counts
            length = batches.pick(lengths.counts, which)
            start = batches.pick(starts, block) - batches.pick(starts, block & _RANKS)
        chunk, room = places.cut(length, *lengths.cut)
    else:
        zeros = tl.zeros(operands.shape, tl.int64)
        length, start = zeros + lengths.block, number * lengths.block
        chunk, room = zeros + lengths.chunk, (zeros + lengths.room).to(tl.int32)
    index = turn * tl.num_programs(0) + tl.program_id(0)
    at, n = places.span(length, chunk, room, batches.field(operands, batches.PART), index)
    in_array = tl.where(is_output, arrays.output, arrays.input) + start + at
    in_scratch = tl.where(
        kind == batches.SCRATCH, arrays.own + (number * wires.LINE + arrays.scratch), 0
    )
    return length, tl.where(kind != 0, n, 0), tl.where(is_array, in_array, in_scratch)


@triton.jit
def run_plan(
    stamp: tl.tensor,
    input: tl.tensor,
    output: tl.tensor,
    turns: tl.tensor,
    length: tl.tensor,
    chunk: tl.tensor,
    room: tl.tensor,
    counts: tl.tuple,
    own: tl.tensor,
    status: tl.tensor,
    table: tl.tensor,
    lane_bytes: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    slice_bytes: tl.tensor,
    chunk_multiple: tl.tensor,
    scratch_bytes: tl.tensor,
    wire_channels: tl.tensor,
    is_alltoallv: tl.tensor,
    LL: tl.constexpr,
    TYPE: tl.constexpr,
    OP: tl.constexpr,
    PRECISION: tl.constexpr,
    ROUTED: tl.constexpr,
    ROWS: tl.constexpr,
    COPY_ACCESSES: tl.constexpr,
    ACCESSES: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """`scratch_bytes` and `wire_channels` are what one channel needs.

    `Lengths` says what the lengths are, and the last three constants are from `Variant`'s loops.
    """
    channel, channels, lane = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    width, slice_bytes = width.to(tl.int32), slice_bytes.to(tl.int32)
    first = table + lane * lane_bytes
    header, operands = batches.fetch(first, width, ROWS)
    call = waits.begin(stamp, status, lane * channels + channel)
    ok = waits.enter(call, own)
    by_column = tl.zeros(operands.shape, tl.int64)
    if not ROUTED and length < 0:
        by_column = _as_columns(counts, ROWS)
    arrays = Arrays(input, output, own, channel * scratch_bytes.to(tl.int32))
    lengths = Lengths(
        length, chunk, room, by_column, (parts, chunk_multiple, channels, slice_bytes)
    )
    connections = channel * wire_channels.to(tl.int32) * _INBOXES
    index, turn = channel * 0, channel * 0
    while turn < turns:
        # Wait for the batch's messages, and for room for those that it sends.
        ends = wires.find_ends(operands, own, connections, LL)
        was_ok, progress, is_foreign = ok, (turn, index), ends.leads & False
        if ROUTED and ok & (turn == 0):
            ok, is_foreign = routing.hear(call, progress, own, operands, ends)
        block_bytes, n, addresses = _locate(arrays, lengths, operands, turn, ROUTED)
        # A rank knows the lengths of its own blocks only, so slices that are empty are left out.
        leads = ends.leads & ((is_alltoallv == 0) | (turn == 0) | (n > 0))
        # A routed call's flags have no length. To wait for one that has shows the host a mismatch.
        flags = wires.flag(call, ends.number, is_foreign.to(tl.int64) if ROUTED else block_bytes)
        if ok:
            ok = wires.wait(call, progress, ends, leads, flags, LL)
        if ROUTED:
            routing.state(own, ends, leads & ok, block_bytes)
            n = routing.kept(own, n)
        leads &= ok
        wires.count(ends, leads)
        sends, receives = leads & ends.outgoing, leads & ends.incoming
        notified, notices = wires.notices(ends, flags)
        if LL:
            ll.announce(ends, sends, flags, n)

        # Move its data.
        is_wire = ends.incoming | ends.outgoing
        addresses = tl.where(is_wire, ends.slot + wires.LINE, addresses)
        peers = tl.where(is_wire, ends.peer + 1, 0)
        move = moves.Move(header, addresses, ends.number.to(tl.int32), peers, slice_bytes)
        begin, end = moves.share(operands, n)
        middle, longest, longest_rest = moves.wide_part(addresses, begin, end)
        if ok:
            wide, rest = (move, begin, middle, longest), (move, middle, end, longest_rest)
            computes = batches.field(header, batches.COMPUTES) != 0
            if PRECISION != "exact":
                if computes | (longest_rest > 0):
                    whole = move, begin, end, longest + longest_rest
                    moves.convert(*whole, longest_rest == 0, ACCESSES, TYPE, PRECISION, not ROUTED)
                else:
                    moves.copy(*wide, True, COPY_ACCESSES)
            elif ROUTED:  # An all-to-all computes nothing.
                moves.copy(*wide, True, COPY_ACCESSES)
                moves.copy(*rest, False, ACCESSES)
            else:
                if LL or computes:
                    ok = moves.reduce(
                        ok, call, progress, *wide, True, ACCESSES, AT_ONCE, LL, TYPE, OP
                    )
                else:
                    moves.copy(*wide, True, COPY_ACCESSES)
                ok = moves.reduce(ok, call, progress, *rest, False, ACCESSES, 1, LL, TYPE, OP)
        elif not was_ok:
            moves.poison(move, operands, begin, end, longest + longest_rest)

        # A block that has just failed begins again, to poison all that it had to write.
        is_last, restarts = batches.field(header, batches.LAST) != 0, was_ok & ~ok
        index = tl.where(is_last | restarts, 0, index + 1)
        turn = tl.where(restarts, 0, turn + is_last.to(tl.int32))
        header, operands = batches.fetch(first + index * (8 + 8 * ROWS * width), width, ROWS)

        # Tell the peers. A credit needs no fence, as all that the block has read has arrived.
        memory.barrier()
        memory.signal(notified, notices, receives & ok)
        if not LL:
            memory.release(notified, notices, sends)
    if ROUTED:
        routing.poison_counts(own, ok)
    waits.leave(ok, call, own)
