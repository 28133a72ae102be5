"""Schedules from MSCCL-IR XML, on the engine."""

import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import plait
from plait.planner.spec import PlanKey
from tests.support import job, public
from tests.unit.formats import files
from tests.unit.formats.programs import random_program

LENGTHS = (0, 1, 7, 1000, 70_001)


def like_numpy(comm, schedule, lengths):
    """Out of place and in place, with whole numbers whose sum is exact in any order."""
    kind, root, n, rank = schedule.collective.name, schedule.collective.root, comm.size, comm.rank
    splits = kind in ("reduce_scatter", "scatter", "all_to_all")
    options = {"algorithm": schedule} | ({"root": root} if schedule.collective.has_root else {})
    for length in lengths:
        shape = n, n if splits else 1, length
        given = np.random.default_rng(length).integers(-99, 99, shape).astype(np.float32)
        wanted = {
            "all_reduce": given.sum(0),
            "reduce": given.sum(0),
            "broadcast": given[root],
            "all_gather": given,
            "gather": given,
            "reduce_scatter": given.sum(0)[rank * splits],
            "scatter": given[root, rank * splits],
            "all_to_all": given[:, rank * splits],
        }[kind].ravel()
        x, receives = given[rank].flatten(), rank == root or kind not in ("reduce", "gather")
        getattr(comm, kind)(x, out=(out := np.full_like(wanted, -1)), **options)
        assert np.array_equal(x, given[rank].ravel()), (schedule, length)
        assert not receives or np.array_equal(out, wanted), (schedule, length)

        whole, own = (
            np.zeros(max(x.size, out.size), np.float32),
            slice(rank * length, (rank + 1) * length),
        )
        x, out = (whole if each.size == whole.size else whole[own] for each in (x, out))
        x[:] = given[rank].ravel()
        getattr(comm, kind)(x, out=out, **options)
        assert not receives or np.array_equal(out, wanted), (schedule, length, "in place")


def run_files(comm, paths, lengths):
    warnings.filterwarnings("ignore", ".* may give ranks different bits")
    for path in paths:
        like_numpy(comm, plait.load(path), lengths)


def save(folder, texts):
    paths = [folder / f"{number}.xml" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    return paths


def written(collective, name, ranks, dialect="azure", **options):
    algorithm = plait.algorithms.get(collective, name)
    root = (ranks - 1) * algorithm.collective.has_root
    return plait.to_xml(algorithm.trace(ranks, root=root), dialect, **options)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_what_only_a_loader_allows_runs_at_any_length(tmp_path, transport):
    texts = [
        files.there_and_back(cnt=100),
        files.exchange(40),
        files.one_by_one(8, proto="LL"),
        files.through_the_wrong_chunk(),
        written("all_reduce", "ring", 2, "rccl", instances=100, limits=False),
    ]
    job.run(2, run_files, save(tmp_path, texts), LENGTHS, env=job.TRANSPORTS[transport])


def test_every_collective_comes_back_from_a_file(tmp_path):
    texts = [
        written(collective, name, 3, dialect, in_place=in_place)
        for collective, name in {
            "all_reduce": "two_shot",
            "reduce": "chain",
            "broadcast": "binomial",
            "all_gather": "two_way_ring",
            "gather": "direct",
            "reduce_scatter": "ring",
            "scatter": "direct",
            "all_to_all": "direct",
        }.items()
        for dialect, in_place in (("azure", True), ("rccl", False))
    ]
    job.run(3, run_files, save(tmp_path, texts), LENGTHS)


def test_released_files_of_rooted_collectives_run():
    paths = sorted((Path(files.__file__).parent / "released").glob("*.xml"))
    assert len(paths) == 4
    job.run(3, run_files, paths, (1, 1000))


@cache
def published_sizes():
    right = (path for path, is_right in public.verdicts().items() if is_right)
    return {path: plait.load(path).collective.ranks for path in right}


@public.needs_data
@pytest.mark.slow
@pytest.mark.parametrize(
    "ranks", [2, 4, *(pytest.param(n, marks=pytest.mark.long) for n in (8, 16))]
)
def test_every_right_published_file_gives_numpys_result(ranks):
    sizes = published_sizes()
    assert set(sizes.values()) == {2, 4, 8, 16}
    paths = [path for path in sizes if sizes[path] == ranks]
    job.run(ranks, run_files, paths, (1, 50_001), deadline=280)


def custom_collectives(comm):
    ran = 0
    for seed in range(60):
        program, wanted = random_program(seed)
        if program.num_ranks != comm.size:
            continue
        schedule = program.lower()
        chunks = schedule.collective.sizes[0][0]
        given = np.random.default_rng(seed).integers(0, 9, (comm.size, chunks, 5000))
        out = comm.run(schedule, given[comm.rank], out=np.full_like(given[0], -1))
        for k in range(chunks):
            bag = wanted.get((comm.rank, k))
            untouched = given[comm.rank, k] if schedule.terms.in_place else -1
            total = sum(n * given[spot] for spot, n in bag.items()) if bag else untouched
            assert (out[k] == total).all(), seed
        ran += 1
    return ran


def test_random_custom_collectives_run():
    assert min(job.run(3, custom_collectives)) > 10


def misfits(comm, all_reduce, broadcast, sums, gappy):
    all_reduce, broadcast, sums, gappy = map(plait.load, (all_reduce, broadcast, sums, gappy))
    x, alone = np.ones(4), comm.split(comm.rank)
    for call, error, message in [
        (lambda: comm.all_gather(x, algorithm=all_reduce), ValueError, "call is all_gather on 2"),
        (
            lambda: alone.all_reduce(x, algorithm=all_reduce),
            ValueError,
            "call is all_reduce on 1 rank",
        ),
        (lambda: comm.broadcast(x, 0, algorithm=broadcast), ValueError, "root 1, but .* root 0"),
        (lambda: comm.all_reduce(x, algorithm=sums), ValueError, "of a custom collective"),
        (lambda: comm.all_reduce(x, algorithm="mine.xml"), ValueError, r"plait.load\('mine.xml'\)"),
        (lambda: comm.run(sums, x, op="avg"), ValueError, "what an average divides by"),
        (lambda: comm.run(gappy, x), TypeError, "only part of the output"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert comm.all_reduce(x, "avg", algorithm=all_reduce).tolist() == [1] * 4
    assert comm.run(sums, x).tolist() == [2] * 4


def test_a_file_that_does_not_fit_the_call_is_an_error(tmp_path):
    half = [files.block(files.step("cpy", "i0", "o0"))]
    texts = [
        files.exchange(1),
        written("broadcast", "direct", 2),
        files.exchange(2, coll="custom"),
        files.algo(half, half, chunks=2, sizes=(2, 2), coll="custom", inplace=0),
    ]
    job.run(2, misfits, *save(tmp_path, texts))


def forced(comm):
    x = np.ones(3, np.float32)
    assert comm.all_reduce(x).tolist() == [2] * 3
    with pytest.raises(ValueError, match="mine is a schedule of all_reduce on 2 ranks"):
        comm.split(comm.rank).all_reduce(x)
    return comm.internal.planning.plans(PlanKey("all_reduce"))[0][1].name


def test_the_setting_names_a_file(tmp_path):
    (path := tmp_path / "My Ring=2.XML").write_text(files.exchange(3))
    settings = [f"all_gather=ring, ALL_REDUCE={path}", f"{path},all_gather=ring"]
    names = job.run(2, forced, env=lambda rank: {"PLAIT_ALGORITHM": settings[rank]})
    assert all(name.startswith("mine") for name in names)


def start(rank):
    with pytest.raises((ValueError, plait.PlaitError)) as caught:
        plait.init()
    return str(caught.value)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("all_reduce={}/{}.xml", "checksum"),
        ("all_gather={}/0.xml", "not of all_gather"),
        ("{}/none.xml", "No such file"),
        ("{}/2.xml", "2.xml is empty"),
        ("{}/3.xml", "deadlock"),
    ],
)
def test_a_bad_file_in_the_setting_fails_at_start_up(tmp_path, setting, message):
    save(tmp_path, [files.exchange(1), files.exchange(2), "", files.one_by_one(3)])

    def env(rank):
        return {"PLAIT_ALGORITHM": setting.format(tmp_path, rank)}

    assert all(message in text for text in job.run(2, start, init=False, env=env))
