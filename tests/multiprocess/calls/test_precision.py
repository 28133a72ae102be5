"""Low precision on the wire, on real processes, bit for bit against NumPy and ml_dtypes."""

import hashlib
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import plait
from plait import algorithms
from plait.planner.quantization import QUANTIZABLE
from tests.support import job
from tests.unit.kernels.quantized_reference import quantized

TYPES = [np.dtype(each) for each in (np.float32, ml_dtypes.bfloat16, np.float16)]
PRECISIONS = ("fp8", "int8", "bf16")
BOUNDS = {"fp8": 0.04, "int8": 0.012, "bf16": 0.003}


def inputs(size, count, dtype=np.float32, scale=1.0):
    normal = np.random.default_rng(count).standard_normal((size, count))
    return (normal * scale).astype(np.float32).astype(dtype)


def error_of(result, exact):
    return np.linalg.norm(result.astype(np.float64) - exact) / np.linalg.norm(exact)


def same(result, expected):
    return result.tobytes() == expected.astype(result.dtype).tobytes()


def shares_summed(terms, precision, divisor=1):
    """As an owner adds them: its own first term exact, the others as they arrive, in rank order."""

    def total(owner):
        wide = [
            term.astype(np.float32) if rank == owner else quantized(term, term.dtype, precision)
            for rank, term in enumerate(terms[:, owner])
        ]
        return sum(wide[1:], wide[0]) / np.float32(divisor)

    return [total(owner) for owner in range(len(terms))]


def bit_for_bit(comm):
    size, rank = comm.size, comm.rank
    cases = [
        *product(TYPES, PRECISIONS, (1, 45, 192)),
        *zip(TYPES, PRECISIONS, [320_000] * 3, strict=True),
    ]
    for dtype, precision, share in cases:
        terms = inputs(size, size * share, dtype).reshape(size, size, share)
        x, options = terms[rank].ravel(), {"precision": precision, "algorithm": "direct"}

        for op, divisor in (("sum", 1), ("avg", size)):
            sums = shares_summed(terms, precision, divisor)
            assert same(comm.reduce_scatter(x, op, **options), sums[rank])
            if share % 64 == 0:
                result = comm.all_reduce(x.copy(), op, precision=precision, algorithm="two_shot")
                assert same(result, quantized(np.concatenate(sums), dtype, precision))

        gathered = [quantized(each.ravel(), dtype, precision) for each in terms]
        assert same(comm.all_gather(x, precision=precision), np.concatenate(gathered))
        received = [quantized(each, dtype, precision) for each in terms[:, rank]]
        received[rank] = terms[rank, rank].astype(np.float32)
        assert same(comm.all_to_all(x, **options), np.concatenate(received))


@pytest.mark.parametrize("env", [job.SHM, job.TCP, job.SHM | {"PLAIT_PROTOCOL": "ll"}], ids=str)
def test_results_are_those_of_the_reference(env):
    job.run(3, bit_for_bit, env=env)


def by_every_algorithm(comm):
    size, rank, digest = comm.size, comm.rank, hashlib.sha256()
    terms = inputs(size, size * 70_001)
    total = terms.astype(np.float64).sum(axis=0)
    exact = {
        "all_reduce": total,
        "reduce_scatter": total.reshape(size, -1)[rank],
        "all_gather": terms.ravel(),
        "all_to_all": terms.reshape(size, size, -1)[:, rank].ravel(),
    }
    for collective in QUANTIZABLE:
        for name in (None, *algorithms.names(collective)):
            result = getattr(comm, collective)(terms[rank].copy(), algorithm=name, precision="int8")
            assert error_of(result, exact[collective]) < BOUNDS["int8"], (collective, name)
            if collective in ("all_reduce", "all_gather"):
                assert error_of(result, exact[collective]) > 1e-3, (collective, name)
                digest.update(result)
    return digest.hexdigest()


@job.every_layout
def test_every_algorithm_gives_all_ranks_the_same_bits(transport):
    assert (
        len(set(job.run(4 if callable(transport) else 3, by_every_algorithm, env=transport))) == 1
    )


def errors_at_any_scale(comm):
    for precision, bound in BOUNDS.items():
        for scale in (1e-20, 3.0, 1e20):
            terms = inputs(comm.size, 1 << 14, scale=scale)
            result = comm.all_reduce(terms[comm.rank].copy(), precision=precision)
            assert bound / 4 < error_of(result, terms.astype(np.float64).sum(axis=0)) < bound


@pytest.mark.parametrize(
    ("size", "per_host"), [(2, 2), pytest.param(18, 1, marks=pytest.mark.slow)]
)
def test_the_error_grows_with_neither_scale_nor_ranks(size, per_host):
    job.run(size, errors_at_any_scale, env=lambda r: {"PLAIT_HOST_ID": str(r // per_host)})


def special_values(comm):
    for dtype, precision in product(TYPES, PRECISIONS):
        largest = float(ml_dtypes.finfo(dtype).max)
        x = np.ones(256, dtype)
        x[32:64] = 0
        x[70], x[100], x[200] = (np.nan, 1, np.inf) if comm.rank else (1, -np.inf, 1)
        x[130] = largest * 0.9  # Only its sum overflows.
        result = comm.all_reduce(x, precision=precision).astype(np.float64)
        spoilt = [70, 100, 130, 200]
        assert np.flatnonzero(~np.isfinite(result)).tolist() == spoilt
        assert not result[32:64].any()
        assert (np.delete(result, [*spoilt, *range(32, 64), *range(128, 160)]) == 2).all()


def test_zeros_stay_and_what_is_not_finite_stays_in_its_place():
    job.run(2, special_values)


def any_layout(comm):
    size, rank = comm.size, comm.rank
    terms = inputs(size, 100_003)
    wanted = comm.all_reduce(terms[rank], out=np.empty_like(terms[0]), precision="fp8")
    assert same(terms, inputs(size, 100_003))
    strided, shared = np.zeros((100_003, 2), np.float32)[:, 1], comm.empty(100_003, np.float32)
    for x in (terms[rank].copy(), strided, shared):
        x[:] = terms[rank]
        assert same(comm.all_reduce(x, precision="fp8", async_op=True).wait(), wanted)
    assert comm.all_reduce(terms[rank, :0], precision="fp8").size == 0

    expected = np.stack([quantized(each, np.float32, "fp8") for each in terms])
    whole = np.where(np.arange(size)[:, None] == rank, terms, np.float32(0))
    assert same(comm.all_gather(whole[rank], out=whole.ravel(), precision="fp8"), expected)
    counts = [0, 70_000, 33]
    joined = [
        quantized(t[:count], np.float32, "int8") for t, count in zip(terms, counts, strict=True)
    ]
    own = terms[rank, : counts[rank]]
    assert same(comm.all_gather(own, counts=counts, precision="int8"), np.concatenate(joined))
    result = comm.all_to_all(np.tile(own, size), send_counts=[len(own)] * size, precision="int8")
    joined[rank] = own
    assert same(result, np.concatenate(joined))
    result = comm.reduce_scatter(terms[rank, : sum(counts)], counts=counts, precision="int8")
    exact = np.split(terms.sum(axis=0), np.cumsum(counts))[rank]
    assert not len(result) or error_of(result, exact) < BOUNDS["int8"]

    parts = comm.all_gather(terms[rank], out=list(np.empty_like(terms)), precision="fp8")
    assert same(np.stack(parts), expected)


@pytest.mark.parametrize("env", [job.SHM, job.TCP | {"PLAIT_CHANNELS": "3"}], ids=str)
def test_in_place_strided_shared_uneven_and_listed(env):
    job.run(3, any_layout, env=env)


def test_the_argument_refuses_what_it_cannot_serve(alone):
    x = np.full(4, 0.1, np.float32)
    for error, text, call in (
        (TypeError, "not of int32", lambda: alone.all_reduce(x.astype("i4"), precision="fp8")),
        (TypeError, "not of float64", lambda: alone.all_gather(x.astype("f8"), precision="bf16")),
        (ValueError, "not 'max'", lambda: alone.reduce_scatter(x, "max", precision="int8")),
        (
            ValueError,
            "'fp8', 'int8', 'bf16', not 'fp4'",
            lambda: alone.all_reduce(x, precision="fp4"),
        ),
        (TypeError, "not scalars", lambda: alone.all_reduce(1.5, precision="fp8")),
        (TypeError, "unexpected keyword", lambda: alone.broadcast(x, precision="fp8")),
    ):
        with pytest.raises(error, match=text):
            call()
    assert same(alone.all_reduce(x.copy(), precision="fp8"), x)  # Nothing has to travel.


def disagree(comm):
    with pytest.raises(plait.MismatchError) as caught:
        comm.all_reduce(np.ones(4096, np.float32), precision=("fp8", "int8", None)[comm.rank])
    return str(caught.value)


@job.every_layout
def test_ranks_that_disagree_on_the_precision_are_told(transport):
    for text in job.run(3, disagree, env=transport):
        for call in (", fp8)", ", int8)", ")"):
            assert f"all_reduce(float32[4096], sum{call}" in text


def quantized_calls(comm):
    terms = inputs(comm.size, 1 << 20)
    x, whole = terms[comm.rank], (terms * 1e6).astype(np.int32)
    calls = {
        "all_reduce": (comm.all_reduce(x.copy()), terms.sum(axis=0)),
        "reduce_scatter": (comm.reduce_scatter(x), terms.sum(axis=0).reshape(2, -1)[comm.rank]),
        "all_gather": (comm.all_gather(x), terms),
        "all_to_all": (comm.all_to_all(x), terms.reshape(2, 2, -1)[:, comm.rank]),
        "short": (comm.all_reduce(x[:16].copy()), terms.sum(axis=0)[:16]),
        "max": (comm.all_reduce(x.copy(), "max"), terms.max(axis=0)),
        "integers": (comm.all_reduce(whole[comm.rank].copy()), whole.sum(axis=0)),
        "float64": (comm.all_reduce(x.astype("f8")), terms.astype("f8").sum(axis=0)),
        "overridden": (comm.all_reduce(x.copy(), precision="exact"), terms.sum(axis=0)),
    }
    return {name for name, (result, exact) in calls.items() if not same(result, exact)}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, set()),
        ({"PLAIT_PRECISION": "fp8"}, {"all_reduce", "reduce_scatter"}),
        ({"PLAIT_PRECISION": "all_to_all=int8, all_gather=bf16"}, {"all_gather", "all_to_all"}),
        ({"PLAIT_PRECISION": "reduce_scatter=exact,FP8"}, {"all_reduce"}),
        ({"PLAIT_PRECISION": "fp8", "PLAIT_REPRODUCIBLE": "1"}, set()),
    ],
)
def test_the_setting_quantizes_only_long_sums_and_what_it_names(cluster, settings, expected):
    places = [cluster.host(), cluster.host()]
    assert job.run(2, quantized_calls, env=settings, places=places) == [expected] * 2


def test_the_setting_leaves_shared_memory_exact():
    assert job.run(2, quantized_calls, env={"PLAIT_PRECISION": "fp8"}) == [set()] * 2


def test_reproducible_sums_refuse_the_argument(no_launcher, monkeypatch):
    monkeypatch.setenv("PLAIT_REPRODUCIBLE", "1")
    with plait.init() as comm, pytest.raises(ValueError, match="PLAIT_REPRODUCIBLE is set"):
        comm.all_reduce(np.ones(4, np.float32), precision="fp8")
