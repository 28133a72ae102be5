"""The kernel. It runs any rank's plan from its step table, one batch after another.

The grid is channels by lanes. A channel is a copy of the whole plan with connections and scratch
of its own, so the proof holds for each, and the channels take the slices of a chunk in turns.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.gpu import layout
from plait.gpu.primitives import batches, ll, memory, moves, places, rounds, routing, waits, wires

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
    counts: tl.tuple  # For each block of the input, and then for each of the output.
    cut: tl.tuple  # The other arguments of `places.cut`.


@triton.jit
def _as_columns(values: tl.tuple, ROWS: tl.constexpr) -> tl.tensor:
    vector = tl.zeros((1, ROWS, batches.COLUMNS), tl.int64)
    columns = memory.opaque(vector + batches.columns()).to(tl.int32)
    for k in tl.static_range(len(values)):
        vector = tl.where(columns == k, values[k], vector)
    return vector


@triton.jit
def _locate(
    arrays: Arrays, lengths: Lengths, operands: tl.tensor, turn: tl.tensor, DYNAMIC: tl.constexpr
) -> tl.tuple:
    """For each operand: its step's block's length, its slice's, and its address if no wire's."""
    kind, number = batches.field(operands, batches.KIND), batches.field(operands, batches.NUMBER)
    is_output, which = kind == batches.OUTPUT, batches.field(operands, batches.LENGTH)
    is_array = is_output | (kind == batches.INPUT)
    block = tl.where(is_output, _RANKS, 0) + (number & _RANKS - 1)
    if DYNAMIC or lengths.block < 0:
        if DYNAMIC:
            length, start = routing.extents(arrays.own, which, block)
        else:
            counts = _as_columns(lengths.counts, operands.shape[1])
            starts = tl.cumsum(counts, 2) - counts
            length = batches.pick(counts, which)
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
def _prefetch(address: tl.tensor, nbytes: tl.tensor, ROWS: tl.constexpr) -> None:
    """A line for each of the grid's threads, which comes while they look up their operands."""
    row = waits.block_number() * ROWS + tl.arange(0, ROWS)[None, :, None]
    at = (row * batches.COLUMNS + batches.columns()) * wires.LINE
    memory.prefetch(address + at, at < nbytes)


@triton.jit
def run_plan(
    stamp: tl.tensor,
    input: tl.tensor,
    output: tl.tensor,
    turns: tl.tensor,
    length: tl.tensor,
    chunk: tl.tensor,
    room: tl.tensor,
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
    input_blocks: tl.tensor,
    counts: tl.tuple,
    LL: tl.constexpr,
    TYPE: tl.constexpr,
    OP: tl.constexpr,
    PRECISION: tl.constexpr,
    DYNAMIC: tl.constexpr,
    ROWS: tl.constexpr,
    COPY_ACCESSES: tl.constexpr,
    ACCESSES: tl.constexpr,
    AHEAD: tl.constexpr,
    NARROW_ACCESSES: tl.constexpr,
) -> None:
    """`scratch_bytes` and `wire_channels` are what one channel needs.

    `Lengths` says what the lengths are, and the last four constants how deep the loops are.
    """
    channel, slice_bytes = tl.program_id(0), slice_bytes.to(tl.int32)
    index, turn = channel * 0, channel * 0
    header, operands = batches.fetch(table, lane_bytes, index, width, ROWS)
    call = stamp, status
    ok = waits.enter(call, own)
    _prefetch(input, input_blocks * length, ROWS)
    arrays = Arrays(input, output, own, channel * scratch_bytes.to(tl.int32))
    lengths = Lengths(length, chunk, room, counts, (parts, chunk_multiple, slice_bytes))
    connections = channel * wire_channels.to(tl.int32) * _INBOXES
    # Otherwise `table.decode_groups` gives a group one batch, as it does for any alltoallv.
    LOOKS_AHEAD: tl.constexpr = PRECISION == "exact" and not DYNAMIC
    while turn < turns:
        # Look up all operands of a decode group.
        ends = wires.find_ends(operands, own, connections)
        inboxes = wires.read_inboxes(ends)
        was_ok, is_foreign = ok, ends.leads & False
        if DYNAMIC and ok & (turn == 0):
            ok, is_foreign = routing.hear(call, (turn, index), own, operands, ends, inboxes)
        block_bytes, n, addresses = _locate(arrays, lengths, operands, turn, DYNAMIC)
        # A rank knows the lengths of its own blocks only, so slices that are empty are left out.
        leads = ends.leads & ((is_alltoallv == 0) | (turn == 0) | (n > 0))
        # A dynamic call's flags have no length. To wait for one that has shows the host a mismatch.
        digest = wires.digest(call, is_foreign.to(tl.int64) if DYNAMIC else block_bytes)
        if DYNAMIC:
            n = routing.kept(own, n)
        messages, must_wait = wires.next_messages(ends, inboxes, digest, LL)
        addresses = tl.where(messages.number != 0, messages.payload, addresses)
        wires.count(ends, messages, leads & ok)
        messages = wires.Messages(messages.number, addresses, digest)  # To share the registers.

        is_open = tl.full((), True, tl.int1)
        while is_open:
            # Wait for a batch's messages, and for room for those that it sends.
            ends = wires.find_ends(operands, own, connections)
            progress, is_own = (turn, index), batches.has_column(header)
            begin, end = moves.share(operands, n, batches.field(header, batches.FIRST))
            shape = moves.shape(is_own & (addresses.to(tl.int32) & 15 != 0), begin, end)
            late = leads & is_own & must_wait & ok
            has_come, worst = wires.wait(call, progress, ends, messages, late, shape, LL)
            ok &= has_come
            if DYNAMIC:
                routing.state(own, messages, leads & ends.outgoing & ok, block_bytes)

            # Move its data.
            move = rounds.Move(header, addresses, messages.number, ends.peer, slice_bytes)
            bounds = moves.find_bounds(worst, begin, end)
            if ok:
                if LL:
                    ok = moves.run_ll(
                        call,
                        progress,
                        move,
                        bounds,
                        TYPE,
                        OP,
                        COPY_ACCESSES,
                        ACCESSES,
                        AHEAD,
                        NARROW_ACCESSES,
                    )
                else:
                    moves.run_simple(
                        move,
                        bounds,
                        TYPE,
                        OP,
                        PRECISION,
                        DYNAMIC,
                        COPY_ACCESSES,
                        ACCESSES,
                        AHEAD,
                        NARROW_ACCESSES,
                    )
            elif not was_ok:
                moves.poison(move, operands, bounds)

            # A block that has just failed begins again, to poison all that it had to write.
            restarts = was_ok & ~ok
            is_open = ~restarts & (batches.field(header, batches.ENDS_GROUP) == 0) & LOOKS_AHEAD
            index, turn = batches.following(header, index, turn)
            index, turn = tl.where(restarts, 0, index), tl.where(restarts, 0, turn)

            # Tell the peers, while the next batch is fetched. The ends are found again, so that
            # they hold no registers during the move.
            ends = wires.find_ends(memory.opaque(operands), own, connections)
            header, operands = batches.fetch(table, lane_bytes, index, width, ROWS)
            wires.notify(ends, messages, leads & is_own & ok, LL)
            if LL:
                ll.refresh(messages, leads & is_own & ok & ends.outgoing, n)
    if DYNAMIC:
        routing.poison_counts(own, ok)
    waits.leave(ok, call, own)
