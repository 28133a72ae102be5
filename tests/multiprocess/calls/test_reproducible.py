"""PLAIT_REPRODUCIBLE: every sum has the bits of a fold over the ranks, as NumPy computes it."""

import math
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import plait
from plait import INPUT, OUTPUT
from plait.bench.tuner import tune
from tests.support import job
from tests.unit.kernels import reference

ON = {"PLAIT_REPRODUCIBLE": "1"}
TYPES = ["float32", "float64", "bfloat16", "float16", "float8_e5m2", "complex64", "complex128"]
SPECIALS = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-40, 1.0]


def on(settings):
    return lambda rank: ON | (settings(rank) if callable(settings) else settings)


def inputs(size, length, name="float32"):
    """Every rank's, of such different magnitudes that the order of adding shows."""
    rng = np.random.default_rng(length)
    shape = size, length * reference.components_of(name)
    values = rng.normal(size=shape) * 2.0 ** rng.integers(-3, 4, shape)
    values[:, 3::7] = rng.choice(SPECIALS, values[:, 3::7].shape)
    values[:, 5::31] = -0.0
    return values.astype(reference.dtype_of(name)).view(getattr(ml_dtypes, name, name))


def folded(rows, op="sum"):
    name = rows.dtype.name
    parts = rows.view(reference.dtype_of(name))
    return reference.reduce(name, op, parts, len(rows)).view(rows.dtype)


def same(a, b):
    return a.dtype == b.dtype and a.tobytes() == b.tobytes()


def apart_and_joined(comm):
    """How many elements change when two arrays are reduced as one."""
    a, b = inputs(comm.size, 100)[comm.rank], inputs(comm.size, 300_000)[comm.rank]
    joined = comm.all_reduce(np.concatenate([b, a]))
    apart = np.concatenate([comm.all_reduce(b), comm.all_reduce(a)])
    return int((joined.view(np.uint32) != apart.view(np.uint32)).sum())


@job.every_layout
def test_reducing_apart_and_joined_gives_the_same_bits(transport):
    assert job.run(4, apart_and_joined, env=on(transport)) == [0] * 4


def test_without_the_setting_they_differ():
    assert min(job.run(4, apart_and_joined, env=job.TCP)) > 0


def every_reduction(comm, types, lengths, turn=0):
    """Each type and length has one operator, and has had all three after three turns."""
    rank, size = comm.rank, comm.size
    for (i, name), (j, length) in product(enumerate(types), enumerate(lengths)):
        op = ["sum", "avg", "prod"][(i + j + turn) % 3]
        rows = inputs(size, length * size, name)
        x, expected, case = rows[rank], folded(rows, op), (name, op, length)
        assert same(comm.all_reduce(x.copy(), op), expected), case
        for root in {0, size // 2, size - 1}:
            result = comm.reduce(x.copy(), root, op)
            assert rank != root or same(result, expected), case
        assert same(comm.reduce_scatter(x, op), np.split(expected, size)[rank]), case
        edges = np.arange(size) ** 2 * length // size
        pieces, share = np.split(x, edges[1:]), np.split(expected, edges[1:])[rank]
        assert same(comm.reduce_scatter(x, op, counts=[*map(len, pieces)]), share), case
        assert same(comm.reduce_scatter(pieces, op), share), case


@pytest.mark.parametrize(
    ("transport", "turn"), [("shm", 0), ("tcp", 1), ("mixed", 2)], indirect=["transport"]
)
def test_every_reduction_has_the_same_bits(transport, turn):
    job.run(5, every_reduction, TYPES, [1, 67, 9001], turn, env=on(transport), deadline=120)


@pytest.mark.parametrize(
    "settings",
    [
        {"PLAIT_PROTOCOL": "ll", "PLAIT_CHANNELS": "3"},
        {"PLAIT_PROTOCOL": "ll128"},
        {"PLAIT_PROTOCOL": "simple", "PLAIT_CHANNELS": "16"},
    ],
    ids=lambda settings: "-".join(settings.values()),
)
def test_protocols_channels_and_placement_change_nothing(settings):
    def env(rank):
        return ON | settings | {"PLAIT_HOST_ID": str(rank % 2)}

    job.run(4, every_reduction, ["float32", "bfloat16"], [40_001, 5], env=env, deadline=120)


def among_many(comm):
    every_reduction(comm, ["bfloat16"], [701, 1])
    # Without a relay's single addition, this would overflow.
    assert (comm.all_reduce(np.full(99, 120, np.int8), "avg") == 120).all()


@pytest.mark.slow
@pytest.mark.long
def test_more_ranks_than_direct_access_serves():
    def env(rank):
        return ON | {"PLAIT_HOST_ID": str(rank // 9)}

    job.run(34, among_many, env=env, deadline=280)


def any_array(comm):
    for name, length in product(["float32", "bfloat16"], [37, 150_001]):
        rows = inputs(comm.size, length, name)
        x, expected = rows[comm.rank], folded(rows)
        shared = comm.empty(length, x.dtype)
        strided = np.empty(2 * length, x.dtype)[::-2]
        unaligned = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype)
        for array in (shared, strided, unaligned):
            array[:] = x
            assert same(comm.all_reduce(array, out=np.empty_like(x)), expected)
            assert same(comm.all_reduce(array, async_op=True).wait(), expected)
        assert same(comm.all_reduce(x[11:].copy()), expected[11:])


@job.every_layout
def test_the_kind_of_array_and_of_call_changes_nothing(transport):
    job.run(4, any_array, env=on(transport))


def forced(comm):
    accepted = {}
    for collective, name in product(["all_reduce", "reduce_scatter"], ["float32", "bfloat16"]):
        rows = inputs(comm.size, 30_000 * comm.size, name)
        whole = folded(rows)
        expected = whole if collective == "all_reduce" else np.split(whole, comm.size)[comm.rank]
        for algorithm in plait.algorithms.names(collective):
            try:
                result = getattr(comm, collective)(rows[comm.rank].copy(), algorithm=algorithm)
            except ValueError as error:
                assert f"PLAIT_REPRODUCIBLE is set, but {algorithm} " in str(error)
            else:
                assert same(result, expected), algorithm
                accepted.setdefault((collective, name), set()).add(algorithm)
    return accepted


def test_a_forced_algorithm_has_the_order_or_is_refused():
    relays = {"relay", "relay_pairwise"}
    once = relays | {"one_shot", "two_shot", "star", "relay_gather"}
    assert job.run(4, forced, env=on(job.two_hosts))[0] == {
        ("all_reduce", "float32"): once | {"fold", "segmented_fold"},
        ("all_reduce", "bfloat16"): once,
        ("reduce_scatter", "float32"): relays | {"direct", "star", "fold", "segmented_fold"},
        ("reduce_scatter", "bfloat16"): relays | {"direct", "star"},
    }


class SumAtLast(plait.Collective):
    def input_blocks(self, rank):
        return [0]

    def output_blocks(self, rank):
        return [0] * (rank == self.ranks - 1)


def summing(order):
    @plait.algorithm(SumAtLast, chunks=1)
    def own(p):
        p.reduce([p.chunk(r, INPUT, 0) for r in order], into=p.chunk(p.size - 1, OUTPUT, 0))

    return plait.compile(own, len(order))


def on_a_ring(comm):
    rows, ring = inputs(3, 99), plait.compile(plait.algorithms.get("all_reduce", "ring"), 3)
    x = rows[comm.rank]
    for refused in (
        lambda: comm.all_reduce(x),
        lambda: comm.all_reduce(0.5),
        lambda: comm.run(ring, x),
        lambda: comm.run(summing([0, 2, 1]), x),
    ):
        with pytest.raises(ValueError, match="does not add in the order of ranks"):
            refused()
    result = comm.run(summing([0, 1, 2]), x)
    assert comm.rank != 2 or same(result, folded(rows))
    # No order can change these.
    assert comm.all_reduce(np.full(9, comm.rank)).tolist() == [3] * 9
    assert comm.all_reduce(np.array([comm.rank == 1])).all()
    for op in ("min", "max"):
        assert same(comm.all_reduce(x.copy(), op), folded(rows, op))
    comm.barrier()


def test_only_calls_whose_bits_depend_on_the_order_are_bound_by_it():
    job.run(3, on_a_ring, env=ON | {"PLAIT_ALGORITHM": "all_reduce=ring"})


def scalars(comm):
    for name in ["float16", "float32", "float64", "complex64", "complex128", "bfloat16"]:
        rows = inputs(comm.size, 18, name)
        for op in reference.operators_of(name):
            expected = folded(rows, op)
            assert same(np.array([comm.all_reduce(x, op) for x in rows[comm.rank]]), expected), op
            if name in ("float64", "complex128"):
                results = [comm.reduce(x, 1, op) for x in rows[comm.rank].tolist()]
                assert comm.rank != 1 or same(np.array(results), expected), (name, op)
    assert comm.all_reduce(2**70 + 1) == comm.size * (2**70 + 1)
    assert type(total := comm.all_reduce(comm.rank or 0.5)) is float
    assert total == 0.5 + math.comb(comm.size, 2)


def test_a_scalar_has_the_bits_of_an_element():
    job.run(5, scalars, env=ON)


def in_a_half(comm):
    with comm.split(comm.rank > 0, -comm.rank) as part:
        rows = inputs(part.size, 200_000)
        assert part.size == 1 or same(part.all_reduce(rows[part.rank].copy()), folded(rows))


def test_a_derived_communicator_adds_in_the_order_of_its_own_ranks():
    job.run(5, in_a_half, env=ON | job.TCP)


def tuning(comm, path):
    tune(comm, ["all_reduce"], max_bytes=64, path=path)


@pytest.mark.slow
@pytest.mark.long
def test_a_table_tuned_under_the_setting_has_its_algorithms(tmp_path):
    path = tmp_path / "table.json"
    job.run(3, tuning, path, env=on(job.two_hosts), deadline=180)
    assert all(f'"{name} simple 1"' in path.read_text() for name in ("ring", "fold", "relay"))
    tuned = ON | {"PLAIT_TUNING": str(path)}
    job.run(3, every_reduction, ["float32"], [3], env=lambda rank: tuned | job.two_hosts(rank))


def start(rank):
    try:
        plait.init().close()
    except plait.MismatchError as error:
        return str(error)


def test_ranks_must_agree_on_it():
    errors = job.run(2, start, init=False, env=lambda rank: ON if rank else {})
    assert all("disagree on PLAIT_REPRODUCIBLE" in error for error in errors)
    off = {"PLAIT_REPRODUCIBLE": "0"}
    assert job.run(2, start, init=False, env=lambda rank: off if rank else {}) == [None] * 2
