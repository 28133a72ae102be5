"""All-reduce of every type with every operator. The result goes to `out`, so values never grow."""

from functools import partial

import ml_dtypes
import numpy as np

from ranks.sweep import trials
from ranks.sweep.trials import Case, Trial, writes

SIZES = (4_064, 1_000_032)  # Odd multiples of the longest element.
PLAIN = "float32 sum"
PERIOD = 16_381  # A prime, and too long for a branch predictor to learn.

OPERATORS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "avg": lambda a, b: average(a, b),
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
NARROW = ["float16", "bfloat16"]
NARROW += [f"float8_{bits}" for bits in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")]
TYPES = {
    "bool": [op for op in OPERATORS if op != "avg"],
    **{f"{sign}int{bits}": list(OPERATORS) for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{name: list(OPERATORS)[:5] for name in [*NARROW, "float32", "float64", "longdouble"]},
    **{name: ["sum", "prod", "avg"] for name in ("complex64", "complex128", "clongdouble")},
}


def average(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind not in "iu":
        return (a + b) / 2
    exact = a.astype(object) + b.astype(object)
    return np.sign(exact) * (abs(exact) // 2)


def period(dtype: np.dtype, rank: int) -> np.ndarray:
    """Floats are quarters from 1/2 to 4 of either sign, so no result is denormal in any type."""
    random = np.random.default_rng(rank)
    if dtype.kind == "b":
        return random.random(PERIOD) < 0.5
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, PERIOD, dtype)
    real, imaginary = random.integers(2, 16, (2, PERIOD)) * random.choice([-0.25, 0.25], PERIOD)
    return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def all_reduce(name: str, op: str, rank: trials.Rank, nbytes: int) -> Trial:
    comm, dtype = rank.comm, np.dtype(getattr(ml_dtypes, name, name))
    count = max(1, nbytes // dtype.itemsize)
    inputs = [period(dtype, each) for each in range(2)]
    wide = [each.astype(np.float32) if name in NARROW else each for each in inputs]
    expected = np.resize(OPERATORS[op](*wide).astype(dtype), count)
    words = -(-count * dtype.itemsize // 4)
    x, out = (rank.empty(words).view(dtype)[:count] for _ in range(2))
    x[:] = np.resize(inputs[rank.rank], count)
    # NumPy compares narrow floats slowly, so their bits are compared.
    bits = f"u{dtype.itemsize}" if name in NARROW else dtype
    check = writes(out.view(bits), expected.view(bits), np.zeros((), bits))
    return Trial(lambda: comm.all_reduce(x, op, out=out), check)


CASES = {
    f"{name} {op}": Case(partial(all_reduce, name, op), SIZES, name)
    for name, operators in TYPES.items()
    for op in operators
}

Rank = partial(trials.Rank, CASES)
