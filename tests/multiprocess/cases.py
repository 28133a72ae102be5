"""Random calls with the results that NumPy expects. Every rank draws the same case from a seed."""

import functools

import ml_dtypes
import numpy as np

QUANTIZED = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float32, np.float32, np.float64, np.longdouble]
TYPES = [np.bool_, np.complex64, np.complex128, *QUANTIZED, *INTEGERS, *FLOATS]
UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
GUARD = 0x5A


def operators(dtype):
    if dtype is np.bool_:
        return list(UFUNCS)
    if dtype in INTEGERS:
        return [*UFUNCS, "avg"]
    return ["sum", "prod", "avg"] + ["min", "max"] * (np.dtype(dtype).kind != "c")


def values(rng, shape, dtype, op):
    """Every partial result of eight of these is exact, so the order of a reduction cannot show."""
    if dtype in INTEGERS:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if dtype is np.bool_:
        return rng.random(shape) < 0.5
    if op == "prod":
        return rng.choice(np.array([-1, 1, 1, 2], np.float32), shape).astype(dtype)
    largest = 1 if dtype in QUANTIZED else 1000
    real, imaginary = rng.integers(-largest, largest, (2, *shape), endpoint=True)
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def reduced(inputs, op):
    dtype = inputs[0].dtype
    if op == "avg" and dtype.kind in "iu":
        total = sum(x.astype(object) for x in inputs)
        return np.where(total < 0, -(-total // len(inputs)), total // len(inputs)).astype(dtype)
    wide = [x.astype(np.float32) if dtype.type in QUANTIZED else x for x in inputs]
    total = functools.reduce(UFUNCS["sum" if op == "avg" else op], wide)
    if op == "avg":
        parts = np.ascontiguousarray(total).view(total.real.dtype)
        total = (parts / parts.dtype.type(len(inputs))).view(total.dtype)
    return total.astype(dtype)


class Placed:
    """An array in one of several layouts, in memory whose other bytes must stay as they are."""

    types = TYPES
    longest = (0, 40, 600, 9000, 70_000, 700_000)
    read = staticmethod(np.asarray)

    def __init__(self, comm, rng, shape, dtype):
        dtype = np.dtype(dtype)
        layout = rng.choice(["flat", "flat", "shared", "shared", "column", "reversed", "fortran"])
        count = int(np.prod(shape)) * (2 if layout == "column" else 1)
        margin = int(rng.choice([64, 65]))
        nbytes = count * dtype.itemsize + 2 * margin
        self.raw = (comm if layout == "shared" else np).empty(nbytes, np.uint8)
        self.raw.fill(GUARD)
        flat = self.raw[margin:-margin].view(dtype)
        if layout == "column":
            flat = flat[::2]
        elif layout == "reversed":
            flat = flat[::-1]
        self.array = flat.reshape(shape, order="F" if layout == "fortran" else "C")

    def fill(self, contents):
        self.array[...] = contents

    def check_surroundings(self):
        self.array[..., None].view(np.uint8)[...] = GUARD
        assert (self.raw == GUARD).all(), "bytes outside the array changed"


def rows_of(rng, row_bytes, lengths):
    longest = int(rng.choice(lengths, p=[0.05, 0.2, 0.25, 0.2, 0.2, 0.1]))
    return int(rng.integers(0, longest // row_bytes, endpoint=True))


def check_call(
    comm, seed, collective, algorithm, root=None, exact_integer_average=False, kind=Placed
):
    size, rank = comm.size, comm.rank
    rng, own = np.random.default_rng(seed), np.random.default_rng([seed, rank])
    dtype = kind.types[rng.integers(len(kind.types))]
    op = str(rng.choice(operators(dtype)))
    if op == "avg" and dtype in INTEGERS and not exact_integer_average:
        op = "sum"
    row = [(), (), (3,), (2, 5)][rng.integers(4)]
    row_bytes = int(np.prod(row)) * np.dtype(dtype).itemsize
    root = int(rng.integers(size)) if root is None else root
    uneven = rng.random() < 0.5 and collective not in ("all_reduce", "reduce", "broadcast")
    if collective == "all_to_all":
        uneven &= algorithm in (None, "direct", "pairwise")
        row_bytes *= size
    counts = np.full((size, size), rows_of(rng, row_bytes, kind.longest))  # From rank to rank.
    if uneven:
        counts = rng.integers(0, counts + 1) * (rng.random((size, size)) < 0.8)
    shares = counts[0].tolist()

    options = {"algorithm": algorithm}
    if collective in ("reduce", "broadcast", "gather", "scatter"):
        options["root"] = root
    if "reduce" in collective:
        options["op"] = op
    if uneven and collective == "all_to_all":
        options["send_counts"] = counts[rank]
        options["recv_counts"] = counts[:, rank].tolist() if rng.random() < 0.5 else None
    elif uneven:
        options["counts"] = "auto" if "gather" in collective and rng.random() < 0.5 else shares

    lengths = {
        "all_gather": shares,
        "gather": shares,
        "reduce_scatter": [sum(shares)] * size,
        "scatter": [sum(shares)] * size,
        "all_to_all": counts.sum(axis=1),
    }.get(collective, shares)
    inputs = [values(rng, (length, *row), dtype, op) for length in lengths]
    expected = expectation(collective, inputs, rank, root, op, counts)

    x = kind(comm, own, inputs[rank].shape, dtype)
    x.fill(inputs[rank])
    placed = [x]
    if expected is not None and (collective == "scatter" or own.random() < 0.5):
        placed.append(kind(comm, own, expected.shape, dtype))
        options["out"] = placed[1].array
    in_place = collective in ("all_reduce", "reduce", "broadcast") and "out" not in options
    source = None if collective == "scatter" and rank != root else x.array
    context = f"seed {seed}: {collective} of {x.array.dtype}{x.array.shape} by {algorithm}, {op}"

    if own.random() < 0.25:
        result = getattr(comm, collective)(source, async_op=True, **options).wait()
    else:
        result = getattr(comm, collective)(source, **options)

    if expected is None:
        assert result is None, context
    else:
        found = kind.read(result)
        assert found.dtype == expected.dtype and np.array_equal(found, expected), context
        assert result is options.get("out", x.array if in_place else result), context
    is_kept = result is x.array or np.array_equal(kind.read(x.array), inputs[rank])
    assert is_kept, f"{context}: input changed"
    for each in placed:
        each.check_surroundings()


def expectation(collective, inputs, rank, root, op, counts):
    def share(x, sizes):
        return np.split(x, np.cumsum(sizes)[:-1])[rank]

    if collective in ("reduce", "gather") and rank != root:
        return None
    if collective in ("all_reduce", "reduce"):
        return reduced(inputs, op)
    if collective == "broadcast":
        return inputs[root]
    if collective in ("all_gather", "gather"):
        return np.concatenate(inputs)
    if collective == "reduce_scatter":
        return reduced([share(x, counts[0]) for x in inputs], op)
    if collective == "scatter":
        return share(inputs[root], counts[0])
    return np.concatenate([share(x, sizes) for x, sizes in zip(inputs, counts, strict=True)])
