"""`all_to_all_dynamic` and `all_to_all_combine`, against a routing worked out in NumPy."""

import ml_dtypes
import numpy as np
import pytest

import plait
from tests.support import job
from tests.unit.kernels.quantized_reference import quantized

UNUSED = -7


def routing(seed, size, rows, capacity, repeats):
    """Every rank's counts and indices."""
    rng = np.random.default_rng(seed)
    counts = rng.choice([0, capacity > 0, capacity // 2, capacity], (size, size))
    return counts, [rng.choice(rows, each.sum(), replace=repeats) for each in counts]


def block(rows, counts, peer):
    return rows[counts[:peer].sum() :][: counts[peer]]


def there_and_back(comm, cases):
    size, rank = comm.size, comm.rank
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        capacity, row = [(5, ()), (4, (2, 3)), (70, (3001,)), (0, (1,))][seed % 4]
        rows, picks, repeats = size * capacity + 3, seed % 3 > 0, seed % 3 > 1
        dtype, integer = rng.choice(["f4", "i8", "f2"]), rng.choice(["i4", "i8", "u1", "i2"])
        counts, indices = routing(seed, size, rows, capacity, repeats)
        indices = indices if picks else [np.arange(each.sum()) for each in counts]
        xs = rng.integers(0, 9, (size, rows, *row)).astype(dtype)

        def array(values, own=np.random.default_rng((seed, rank))):  # noqa: B008
            """Flat, strided or shared, whatever the peers' are."""
            wide = np.empty((*values.shape, 2), values.dtype)
            kinds = np.empty_like(values), wide[..., 0], comm.empty(values.shape, values.dtype)
            result = kinds[own.integers(3)]
            result[...] = values
            return result

        x, out = array(xs[rank]), array(np.full((size, capacity, *row), UNUSED, dtype))
        sent, received = array(counts[rank].astype(integer)), array(np.full(size, 99, integer))
        # Entries beyond those in use are never looked at.
        named = array(np.append(indices[rank], -1).astype("i4")) if picks else None
        assert comm.all_to_all_dynamic(x, sent, out=out, recv_counts=received, indices=named) is out
        assert np.array_equal(received, counts[:, rank])
        for peer, count in enumerate(counts[:, rank]):
            assert np.array_equal(
                out[peer, :count], block(xs[peer, indices[peer]], counts[peer], rank)
            )
            assert (out[peer, count:] == UNUSED).all()

        out += rank
        back, expected = array(np.full_like(xs[0], UNUSED)), np.full_like(xs[0], UNUSED)
        comm.all_to_all_combine(out, received, out=back, recv_counts=sent, indices=named)
        expected[indices[rank]] = 0
        for index, peer in zip(indices[rank], np.repeat(range(size), counts[rank]), strict=True):
            expected[index] += xs[rank, index] + peer
        assert np.array_equal(back, expected)


def test_rows_go_where_they_are_routed_and_come_back(transport, soak):
    job.run(3, there_and_back, 24 * soak, env=transport, deadline=60 * soak)


@pytest.mark.parametrize(
    ("size", "env"),
    [
        (1, {}),
        (2, {"PLAIT_CHANNELS": "3"}),
        (2, {"PLAIT_PROTOCOL": "ll128"}),
        (4, {"PLAIT_ALGORITHM": "pairwise"} | job.TCP),
    ],
)
def test_any_plan_of_an_all_to_all_serves(size, env):
    job.run(size, there_and_back, 12, env=env)


def counts_from_earlier_calls(comm):
    x, out = np.arange(8.0) + 10 * comm.rank, np.zeros((2, 4))
    counts, indices, received = np.full(2, -1), np.full(4, 99), np.zeros(2, int)
    back = np.zeros(8)
    if comm.rank == 0:
        comm.recv(np.zeros(1), 1)  # Rank 1 has made all its calls before the first can end.
        counts[:], indices[:] = (1, 3), (7, 0, 2, 4)
    works = [
        comm.broadcast(counts, async_op=True),
        comm.broadcast(indices, async_op=True),
        comm.all_to_all_dynamic(
            x, counts, out=out, recv_counts=received, indices=indices, async_op=True
        ),
        comm.all_to_all_combine(
            out, received, out=back, recv_counts=counts, indices=indices, async_op=True
        ),
    ]
    if comm.rank == 1:
        assert counts[0] == -1
        comm.send(np.zeros(1), 0)
    works[-1].wait()
    assert np.array_equal(back, np.where(np.isin(range(8), indices), x, 0))
    return out.tolist()


def test_counts_are_read_when_the_call_starts():
    outs = job.run(2, counts_from_earlier_calls)
    assert outs == [[[7, 0, 0, 0], [17, 0, 0, 0]], [[0, 2, 4, 0], [10, 12, 14, 0]]]


MISTAKES = [
    ({"counts": [1, 5, 1]}, "_counts[1] is 5, but the capacity is 4", "over the capacity"),
    ({"counts": [1, 1, -2]}, "_counts[2] is -2", "a negative count"),
    ({"counts": np.array([1, 1, 2**63], "u8")}, "_counts[2] is", "count"),
    ({"counts": [4, 1, 4]}, "adds up to 9, but", "too many rows"),
    ({"indices": [0, 1]}, "adds up to 3, but indices has 2", "too many rows"),
    ({"indices": [0, 6, 1]}, "indices[1] is 6, but", "a bad index"),
    ({"indices": [0, 1, -1]}, "indices[2] is -1, but", "a bad index"),
]


def misrouted(comm):
    for combines in (False, True):
        for mistake, own_text, peers_text in MISTAKES:
            own = {"counts": [1, 1, 1], "indices": None} | (mistake if comm.rank == 1 else {})
            # Rows longer than a slice, between guards.
            packed, padded = np.zeros((8, 80_000), "f4"), np.zeros((5, 4, 80_000), "f4")
            x, out = (padded[1:-1], packed[1:-1])[:: 1 if combines else -1]
            x[...], received = 1, np.ones(3, int)
            with pytest.raises(plait.RoutingError) as caught:
                if combines:
                    comm.all_to_all_combine(
                        x, received, out=out, recv_counts=own["counts"], indices=own["indices"]
                    )
                else:
                    comm.all_to_all_dynamic(
                        x, own["counts"], out=out, recv_counts=received, indices=own["indices"]
                    )
            assert caught.value.ranks == [1]
            assert (own_text if comm.rank == 1 else peers_text) in str(caught.value)
            assert not any(each[[0, -1]].any() for each in (packed, padded))
            assert out.sum() == (0 if comm.rank == 1 else 2 * 80_000)
            assert combines or received.tolist() == ([0, 0, 0] if comm.rank == 1 else [1, 0, 1])
    assert comm.all_reduce(1) == 3


def test_wrong_routing_is_an_error_on_every_rank_and_harms_nothing(transport):
    job.run(3, misrouted, env=transport)


def disagree(comm, on):
    x, out, counts = np.ones((8, 3)), np.zeros((2, 4 + comm.rank * (on == "capacity"), 3)), [2, 2]
    with pytest.raises(plait.MismatchError) as caught:
        comm.all_to_all_dynamic(x, counts, out=out, recv_counts=np.zeros(2, int))
        comm.all_to_all_combine(out, counts, out=x, recv_counts=[2 - comm.rank, 2])
        comm.barrier()
    return str(caught.value)


@pytest.mark.parametrize(
    ("on", "text"),
    [
        ("capacity", "all_to_all_dynamic(float64[2, 5, 3])"),
        ("counts", "48 bytes where it expects 24"),
    ],
)
def test_ranks_that_disagree_are_told(on, text):
    assert all(text in each for each in job.run(2, disagree, on))


def in_fp8(comm):
    xs = np.random.default_rng(0).standard_normal((2, 300, 1024)).astype(ml_dtypes.bfloat16)
    out, received, indices = (
        np.zeros((2, 200, 1024), xs.dtype),
        np.zeros(2, int),
        np.arange(300)[::-1],
    )
    comm.all_to_all_dynamic(
        xs[comm.rank], [150, 150], out=out, recv_counts=received, indices=indices, precision="fp8"
    )
    rows = xs[:, ::-1].reshape(2, 2, 150, 1024)[:, comm.rank]
    rows[1 - comm.rank] = quantized(rows[1 - comm.rank], xs.dtype, "fp8")
    assert out[:, :150].tobytes() == rows.tobytes()


def test_rows_can_travel_quantized(transport):
    job.run(2, in_fp8, env=transport)


def bytes_sent():
    with open("/proc/net/dev") as table:
        return sum(int(line.partition(":")[2].split()[8]) for line in list(table)[2:])


def few_rows_of_many(comm):
    x, out = np.ones((2048, 1024), "f4"), np.zeros((2, 1024, 1024), "f4")
    comm.barrier()
    before = bytes_sent()
    comm.all_to_all_dynamic(x, [25, 25], out=out, recv_counts=np.zeros(2, int))
    comm.barrier()
    return bytes_sent() - before


def test_only_the_rows_in_use_travel(cluster):
    for sent in job.run(2, few_rows_of_many, places=[cluster.host(), cluster.host()]):
        assert 25 * 4096 < sent < 3 * 25 * 4096


def test_bad_arguments_are_refused_at_the_call(alone):
    right = {
        "x": np.ones((4, 3)),
        "send_counts": [2],
        "out": np.ones((1, 200, 3)),
        "recv_counts": np.ones(1, int),
    }
    for error, text, change in (
        (ValueError, r"needs \(1, capacity, 3\)", {"out": np.ones((4, 3))}),
        (ValueError, r"needs \(1, capacity, 3\)", {"out": np.ones((2, 4, 3))}),
        (ValueError, "without elements", {"x": np.ones((4, 0)), "out": np.ones((1, 4, 0))}),
        (TypeError, "out has type float32", {"out": np.ones((1, 4, 3), "f4")}),
        (TypeError, "must hold integers, not float64", {"send_counts": [2.0]}),
        (ValueError, "one entry for each of 1 ranks", {"send_counts": [1, 1]}),
        (ValueError, "one axis", {"indices": np.zeros((1, 2), int)}),
        (TypeError, "recv_counts", {"recv_counts": [0]}),
        (TypeError, "read-only", {"recv_counts": np.broadcast_to(0, 1)}),
        (ValueError, "cannot count to the capacity of 200", {"recv_counts": np.ones(1, "i1")}),
        (TypeError, "needs the argument 'recv_counts'", {"recv_counts": None}),
    ):
        with pytest.raises(error, match=text):
            alone.all_to_all_dynamic(**right | change)
    alone.all_to_all_dynamic(**right | {"send_counts": [0], "indices": []})


def test_an_input_that_overlaps_the_output_is_read_first(alone):
    x, received = np.arange(4.0), np.zeros(1, int)
    alone.all_to_all_dynamic(x, [4], out=x[None], recv_counts=received, indices=[3, 2, 1, 0])
    assert x.tolist() == [3, 2, 1, 0]


def test_repeated_rows_are_added_in_float32(alone):
    x, out = np.array([[256] + [1] * 4], ml_dtypes.bfloat16), np.zeros(1, ml_dtypes.bfloat16)
    assert alone.all_to_all_combine(x, [5], out=out, recv_counts=[5], indices=[0] * 5)[0] == 260
    with pytest.raises(plait.RoutingError, match="cannot be added"):
        alone.all_to_all_combine(
            x.view("S2"), [2], out=out.view("S2"), recv_counts=[2], indices=[0, 0]
        )


def test_an_error_that_nobody_waited_for_is_raised_by_close(no_launcher):
    comm = plait.init()
    comm.all_to_all_dynamic(
        np.ones(2), [3], out=np.ones((1, 2)), recv_counts=np.ones(1, int), async_op=True
    )
    comm.barrier()
    with pytest.raises(plait.RoutingError, match="the capacity is 2"):
        comm.close()
