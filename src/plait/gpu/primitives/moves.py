"""The loops that move a batch's data: each row reduces its sources and stores to its targets.

A loop is *wide* if it accesses whole units, which needs a batch's addresses to be aligned. What is
left goes through one that takes any address and length.
"""

import triton
import triton.language as tl

from plait.gpu.primitives import batches, memory, rounds, waits
from plait.gpu.primitives.rounds import ACCESS, Move, Window

_RAGGED, _MISALIGNED = tl.constexpr(1 << 28), tl.constexpr(1 << 29)  # Longer than any slice.


@triton.jit
def share(operands: tl.tensor, n: tl.tensor, column: tl.tensor) -> tl.tuple:
    """Where each row's share of that column's slice begins and ends."""
    fraction = batches.field(operands, batches.FRACTION)
    last = tl.maximum(n - 1, 0).to(tl.uint32) // ACCESS
    each = (last * fraction // batches.WHOLE + 1).to(tl.int32) * ACCESS
    begin = batches.field(operands, batches.SHARE) * each
    end = tl.maximum(tl.minimum(begin + each, n), begin)
    return batches.pick(begin, column), batches.pick(end, column)


@triton.jit
def shape(is_misaligned: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Each row's length, unless something else decides which loops the batch needs."""
    return tl.where(is_misaligned, _MISALIGNED, tl.where(end & 15 != 0, _RAGGED, end - begin))


@triton.jit
def find_bounds(worst: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tuple:
    """Each row's begin, the end of its wide part and its end; then the most bytes in either part.

    `worst` is the block's largest `shape`.
    """
    middle, longest, rest = end, worst, worst * 0
    if worst >= _RAGGED:
        longest = batches.largest_of_block(end - begin)
        if worst == _MISALIGNED:  # The other rows would only wait for that one.
            middle, longest, rest = begin, rest, longest
        else:  # The loops meet at the edge of a scale block.
            middle, rest = tl.where(end & 15 != 0, end & -ACCESS, end), rest + ACCESS
    return begin, middle, end, longest, rest


@triton.jit
def _sweep(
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
    """Move each thread's units from `start` to its row's `end`, which is at most `longest` on.

    It returns how far each has come. One whose cells are late stays, and says in which column.
    """
    first, last = rounds.targets(move)
    late = tl.zeros(start.shape, tl.int32)
    for _ in range(0, longest, ACCESSES * ACCESS):
        window = rounds.window_at(start, end, ACCESSES, WIDE)
        unit, missing = rounds.result(move, window, WIDE, AHEAD, LL, TYPE, OP)
        if LL:
            late = tl.max(tl.where(window.left > 0, missing, 0), 0, keep_dims=True)
            window = Window(start, window.strides, tl.where(late == 0, window.left, 0))
        for column in range(first, last):
            rounds.store(move, column, window, unit, WIDE, LL)
        start += tl.where(late == 0, ACCESSES * ACCESS, 0)
    return start, late


@triton.jit
def run_ll(
    call: tl.tuple,
    progress: tl.tuple,
    move: Move,
    bounds: tl.tuple,
    TYPE: tl.constexpr,
    OP: tl.constexpr,
    COPY_ACCESSES: tl.constexpr,
    ACCESSES: tl.constexpr,
    AHEAD: tl.constexpr,
    NARROW_ACCESSES: tl.constexpr,
) -> tl.tensor:
    """Move a batch, and say whether the host let it.

    A flag may overtake its cells, so it sweeps each part until every thread has had its own.
    """
    begin, middle, end, longest, longest_rest = bounds
    start, stop, spins = begin + 16 * batches.columns(), middle, progress[0] * 0
    ok, is_wide = tl.full((), True, tl.int1), tl.full((), True, tl.int1)
    while ok & ((longest > 0) | (longest_rest > 0)):
        if longest <= 0:
            start, stop, is_wide = middle + 16 * batches.columns(), end, ~is_wide
            longest, longest_rest = longest_rest, tl.zeros_like(longest_rest)
        part = move, start, stop, longest
        if not is_wide:
            start, late = _sweep(*part, False, NARROW_ACCESSES, 0, True, TYPE, OP)
        elif batches.field(move.header, batches.COMPUTES) != 0:
            start, late = _sweep(*part, True, ACCESSES, AHEAD, True, TYPE, OP)
        else:
            start, late = _sweep(*part, True, COPY_ACCESSES, 0, True, TYPE, "copy")
        longest = tl.zeros_like(longest)
        if batches.field(move.header, batches.RECEIVES) != 0:
            longest = batches.largest_of_block(stop - start)
        if longest > 0:
            culprits = tl.where(late != 0, batches.pick(move.peers, late - 1) + 1, 0)
            culprit = batches.largest_of_block(culprits)
            if culprit != 0:
                ok, spins = waits.spin(call, progress, culprit, spins)
    waits.end_wait(call, spins)
    return ok


@triton.jit
def run_simple(
    move: Move,
    bounds: tl.tuple,
    TYPE: tl.constexpr,
    OP: tl.constexpr,
    PRECISION: tl.constexpr,
    DYNAMIC: tl.constexpr,
    COPY_ACCESSES: tl.constexpr,
    ACCESSES: tl.constexpr,
    AHEAD: tl.constexpr,
    NARROW_ACCESSES: tl.constexpr,
) -> None:
    """Move a batch. A dynamic call is an all-to-all, and adds nothing."""
    begin, middle, end, longest, longest_rest = bounds
    start = begin + 16 * batches.columns()
    computes = batches.field(move.header, batches.COMPUTES) != 0
    if PRECISION != "exact":
        if computes | (longest_rest > 0):
            # Its code is long, so one loop serves wide and narrow.
            for done in range(0, longest + longest_rest, ACCESSES * ACCESS):
                window = rounds.window_at(start + done, end, ACCESSES, False)
                rounds.convert(move, window, longest_rest == 0, TYPE, PRECISION, not DYNAMIC)
        else:
            _sweep(move, start, middle, longest, True, COPY_ACCESSES, 0, False, TYPE, "copy")
    else:
        if not DYNAMIC and computes:
            _sweep(move, start, middle, longest, True, ACCESSES, AHEAD, False, TYPE, OP)
        else:
            _sweep(move, start, middle, longest, True, COPY_ACCESSES, 0, False, TYPE, "copy")
        rest = move, middle + 16 * batches.columns(), end, longest_rest
        _sweep(*rest, False, NARROW_ACCESSES, 0, False, TYPE, "copy" if DYNAMIC else OP)


@triton.jit
def poison(move: Move, operands: tl.tensor, bounds: tl.tuple) -> None:
    """Set every bit of a failed call's result, so that what runs after it meets NaNs.

    In place, a chunk that is only copied from the input is that input, and stays.
    """
    begin, _, end, longest, longest_rest = bounds
    addresses, kinds = move.addresses, batches.field(operands, batches.KIND)
    first, stop = rounds.sources(move)
    is_copied = (kinds == batches.INPUT) & (stop == first + 1)
    kept = batches.pick(tl.where(is_copied, addresses, 0), first)
    offsets = begin + batches.columns()
    for column in range(stop, rounds.targets(move)[1]):
        address = batches.pick(tl.where(kinds == batches.OUTPUT, addresses, 0), column)
        limit = tl.where((address != 0) & (address != kept), end, 0)
        for done in range(0, longest + longest_rest, batches.COLUMNS):
            ones = tl.full(address.shape, -1, tl.int64)
            memory.store(address + done + offsets, ones, done + offsets < limit, 1)
