"""Kernels give the engine's bits, in every type, operator and precision, for any schedule."""

import ml_dtypes
import numpy as np
import pytest

import plait
from plait.language import INPUT, OUTPUT, SCRATCH, AllReduce, Collective
from tests.multiprocess import cases
from tests.multiprocess.gpu import ranks
from tests.multiprocess.gpu.ranks import array, tensor

pytestmark = pytest.mark.slow

FLOATS = [np.float32, ml_dtypes.bfloat16, np.float16]


def any_bits(rng, count, dtype):
    """Half ordinary values, and half anything: subnormals, infinities, NaNs and both zeros."""
    dtype = np.dtype(dtype)
    x = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    if dtype.kind in "iub":
        return x if dtype.kind != "b" else rng.random(count) < 0.5
    x[: count // 2] = rng.standard_normal(count // 2) * 10.0 ** rng.integers(-2, 3)
    x[-40:] = rng.choice([0.0, -0.0, np.inf, -np.inf, np.nan, 1.0], 40)
    tiny, largest = ml_dtypes.finfo(dtype).smallest_subnormal, ml_dtypes.finfo(dtype).max
    x[:64] = rng.integers(-100, 100, 64) * float(tiny)
    x[64:72] = float(largest) * rng.uniform(-1, 1, 8)
    return x


def assert_same(found, expected, what):
    """But for which NaN."""
    with np.errstate(all="ignore"):
        nan = expected != expected
        assert np.array_equal(found != found, nan), what
    assert found[~nan].tobytes() == expected[~nan].tobytes(), what


def compare(comm, method, x, **options):
    expected = getattr(comm, method)(x.copy(), **options)
    found = array(getattr(comm, method)(tensor(x), **options))
    assert_same(found, expected, f"{method} of {x.dtype} with {options}")


def arithmetic(comm, types):
    rng = np.random.default_rng(comm.rank)
    for dtype in types:
        kind = np.dtype(dtype).kind
        for op in cases.operators(dtype):
            if (op, kind) not in (("avg", "i"), ("avg", "u"), ("prod", "c")):
                x = any_bits(rng, 1001, dtype)
                compare(comm, "all_reduce", x, op=op, algorithm="one_shot")


@pytest.mark.parametrize(
    ("size", "types"),
    [
        (3, [*FLOATS, np.float64, np.complex64, np.complex128]),
        # No order of terms can change these, so two ranks are enough.
        (2, [np.bool_, np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64]),
    ],
    ids=["floats", "integers"],
)
def test_operators(size, types):
    ranks.run(size, arithmetic, types)


def quantization(comm, precision):
    rng = np.random.default_rng(comm.rank)
    for dtype in FLOATS[: 1 if precision == "bf16" else 3]:
        x = any_bits(rng, 3 * 1111, dtype)
        compare(comm, "all_reduce", x, algorithm="two_shot", precision=precision)
        compare(comm, "all_gather", x, algorithm="direct", precision=precision)
    x = rng.standard_normal(3 * (7001 if ranks.ON_GPU else 3001), np.float32)
    compare(comm, "all_reduce", x, op="avg", algorithm="ring", precision=precision)
    others = [("all_gather", "ring"), ("reduce_scatter", "direct"), ("all_to_all", "direct")]
    for (method, algorithm), turn in zip(others, ("bf16", "int8", "fp8"), strict=True):
        if ranks.ON_GPU or precision == turn:  # Each takes the interpreter seconds.
            compare(comm, method, x, algorithm=algorithm, precision=precision)
    exact, lossy = comm.all_reduce(x.copy()), array(comm.all_reduce(tensor(x), precision=precision))
    return float(np.linalg.norm(lossy - exact) / np.linalg.norm(exact))


@pytest.mark.parametrize(("precision", "bound"), [("fp8", 0.045), ("int8", 0.01), ("bf16", 0.003)])
def test_precisions(precision, bound):
    assert all(bound / 3 < error < bound for error in ranks.run(3, quantization, precision))


@plait.algorithm(AllReduce, chunks=2)
def through_scratch(p):
    """Each half is summed pair by pair in another rank's scratch."""
    for half in (0, 1):
        total = p.chunk(0, INPUT, half).copy(half + 1, SCRATCH, 0)
        for rank in p.ranks[1:]:
            total = p.reduce(
                [total, p.chunk(rank, INPUT, half)], into=p.chunk(half + 1, SCRATCH, rank)
            )
        for rank in p.ranks:
            total.copy(rank, OUTPUT, half)


class Shift(Collective):
    name = "shift"

    def input_blocks(self, rank):
        return [rank]

    def output_blocks(self, rank):
        return [(rank - 1) % self.ranks]


@plait.algorithm(Shift, chunks=1)
def shift(p):
    for rank in p.ranks:
        p.chunk(rank, INPUT, 0).copy((rank + 1) % len(p.ranks), OUTPUT, 0)


def users_schedules(comm, xml):
    x = np.random.default_rng(comm.rank).standard_normal(5003, np.float32)
    compare(comm, "all_reduce", x, algorithm=through_scratch)
    compare(comm, "all_reduce", x, algorithm=plait.load(xml))
    schedule = plait.compile(shift, comm.size)
    assert_same(array(comm.run(schedule, tensor(x))), comm.run(schedule, x), "shift")
    comm.run(schedule, same := tensor(x), out=same)
    assert_same(array(same), comm.run(schedule, x), "shift onto its input")

    whole = tensor(np.zeros((comm.size, 5003), np.float32))
    whole[comm.rank] = tensor(x)
    comm.all_gather(whole[comm.rank], out=whole.view(-1))
    assert_same(array(whole).ravel(), comm.all_gather(x), "all_gather in place")
    both = tensor(np.concatenate([x, x[:1]]))
    comm.all_reduce(both[:-1], out=both[1:], algorithm="ring")
    assert_same(array(both[1:]), comm.all_reduce(x.copy(), algorithm="ring"), "shifted by one")
    z = x[:5002].view(np.complex64)
    assert_same(array(comm.all_gather(tensor(z).conj())), comm.all_gather(z.conj()), "conjugate")


def test_users_schedules_and_overlapping_arrays(shell):
    xml = shell.folder / "ring.xml"
    xml.write_bytes(shell.run("compile", "all_reduce=ring", "--ranks", 3).stdout)
    ranks.run(3, users_schedules, str(xml))
