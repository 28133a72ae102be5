"""`plait bench`, with real ranks."""

import json
import os
import signal

import pytest

from plait.bench import Sweep, measure
from plait.bench.report import document
from tests.support import job
from tests.support.shell import read_until

BRIEF = ["-n", 2, "-w", 1]
ENDLESS = ["bench", "all_reduce", "--ranks", 2, "-n", 10**12]


def measured(shell, *args):
    result = shell.run("bench", *args, *BRIEF, "--json")
    assert (result.returncode, result.stderr) == (0, b"")
    return json.loads(result.stdout)


def table(result):
    return [line.split() for line in result.stdout.decode().splitlines() if line[0] != "#"]


def test_the_table_has_the_columns_of_nccl_tests(shell):
    result = shell.run("bench", "all_reduce", "--ranks", 2, "-e", "1M", "-f", 64, "-J", "out.json")
    assert (result.returncode, result.stderr) == (0, b"")
    text = " ".join(result.stdout.decode().split())
    assert "# size count type redop root" + 2 * " time algbw busbw #wrong" in text
    assert "# Out of bounds values : 0 OK" in text
    saved = json.loads((shell.folder / "out.json").read_text())["results"]
    for size, row, record in zip([8, 512, 32768], table(result), saved, strict=True):
        assert row[:5] == [str(size), str(size // 4), "float32", "sum", "-1"]
        for cells, timing in [(row[5:9], record["out_of_place"]), (row[9:], record["in_place"])]:
            expected = [timing["seconds"] * 1e6, timing["algbw"], timing["busbw"], 0]
            assert list(map(float, cells)) == pytest.approx(expected, rel=1e-3, abs=0.006)


def report_of(comm, sweep):
    return document(sweep, comm.size, list(measure(comm, sweep)))


@pytest.mark.parametrize("shared", [False, True], ids=["ordinary", "shared"])
@pytest.mark.parametrize(
    ("collective", "blocks", "bus_factor", "forms"),
    [
        ("all_reduce", 1, 4 / 3, ["out_of_place", "in_place"]),
        ("reduce", 1, 1, ["out_of_place", "in_place"]),
        ("broadcast", 1, 1, ["in_place"]),
        ("all_gather", 3, 2 / 3, ["out_of_place", "in_place"]),
        ("gather", 3, 2 / 3, ["out_of_place", "in_place"]),
        ("reduce_scatter", 3, 2 / 3, ["out_of_place", "in_place"]),
        ("scatter", 3, 2 / 3, ["out_of_place", "in_place"]),
        ("all_to_all", 3, 2 / 3, ["out_of_place"]),
        ("sendrecv", 1, 1, ["out_of_place"]),
    ],
)
def test_every_collective(collective, blocks, bus_factor, forms, shared):
    options = {"factor": 1000, "iterations": 2, "warmups": 1, "root": "all", "shared": shared}
    report = job.run(3, report_of, Sweep(collective, 0, 1 << 20, **options))[0]
    assert (report["ranks"], report["wrong"], report["shared"]) == (3, 0, shared)
    for row in report["results"]:
        assert row["size"] == row["count"] * blocks * 4
        assert [form for form in ("out_of_place", "in_place") if row[form]] == forms
        for timing in map(row.get, forms):
            assert timing["algbw"] == pytest.approx(row["size"] / timing["seconds"] / 1e9)
            assert timing["busbw"] == pytest.approx(timing["algbw"] * bus_factor)


def test_every_root_on_shared_arrays(shell):
    report = measured(shell, "gather", "--ranks", 2, "-b", 64, "-e", 64, "-r", "all", "--shared")
    assert report["shared"] and [row["root"] for row in report["results"]] == [0, 1]


@pytest.mark.slow
def test_every_type_and_operator(shell):
    options = ["-b", "4K", "-e", "4K", "-d", "all", "-o", "all", "--algorithm", "ring"]
    report = measured(shell, "all_reduce", "--ranks", 3, *options)
    assert (report["wrong"], report["algorithm"]) == (0, "ring")
    elements = {(row["dtype"], row["op"]) for row in report["results"]}
    assert {("bfloat16", "avg"), ("bool", "bxor"), ("complex64", "prod")} < elements
    assert ("int32", "avg") not in elements


def test_without_ranks_it_joins_the_launchers_job(shell):
    command = ["bench", "all_gather", "-e", 64, "--json"]
    result = shell.run("run", "-n", 2, "--no-label", "-m", "plait", *command)
    assert (result.returncode, json.loads(result.stdout)["ranks"]) == (0, 2)


def test_iterations_mistaken_for_ranks_get_a_hint(shell):
    result = shell.run("bench", "all_reduce", "-n", 2, "-e", 8)
    assert result.returncode == 0 and b"--ranks N" in result.stderr


def test_alone_and_unchecked(shell):
    report = measured(shell, "reduce", "-e", 4, "-d", "half", "-c", 0)
    assert (report["ranks"], report["wrong"]) == (1, None)
    assert [(row["size"], row["dtype"]) for row in report["results"]] == [(4, "float16")]


@pytest.mark.parametrize(
    ("fault", "wrong"),
    [
        ("(x if out is None else out)[-1] += rank", ["1", "1"]),
        ("x[:2] -= rank * (out is not None)", ["2", "0"]),
    ],
    ids=["result", "input"],
)
def test_a_wrong_element_on_one_rank_fails_the_run(shell, fault, wrong):
    script = shell.script(f"""
        import plait, plait.cli
        from unittest import mock

        comm = plait.init()
        rank, right = comm.rank, comm.all_reduce

        def faulty(x, op, out=None, algorithm=None):
            right(x, op, out=out)
            {fault}

        comm.all_reduce = faulty
        mock.patch.object(plait, "init", lambda: comm).start()
        plait.cli.main()
    """)
    result = shell.run("run", "-n", 2, "--no-label", script, "bench", "all_reduce", "-e", 8)
    assert result.returncode == 1
    assert [[row[8], row[12]] for row in table(result)] == [wrong]
    assert b": 2 FAILED" in result.stdout
    assert b"plait: all_reduce left 2 wrong elements" in result.stderr


def test_ctrl_c(shell):
    process = shell.start(*ENDLESS)
    read_until(process.stdout, b"(GB/s)")
    process.send_signal(signal.SIGINT)
    result = shell.finish(process)
    assert result.returncode == 130
    assert b"Traceback" not in result.stderr


@pytest.mark.slow
def test_a_killed_rank_is_named(shell):
    process = shell.start(*ENDLESS)
    read_until(process.stdout, b"(GB/s)")
    os.kill(*shell.running("RANK=1"), signal.SIGKILL)
    result = shell.finish(process)
    assert result.returncode in (1, 137)  # Its peer may notice, and exit, before it is quite dead.
    assert b"rank 1" in result.stderr
    assert b"Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["allreduce"], "choose from all_reduce,"),
        (["reduce", "-b", "lots"], "not a size"),
        (["reduce", "-r", 2], "root 2 is not among ranks 0 to 1"),
        (["reduce", "-e", "1024T"], "lower the last size"),
        (["all_gather", "--algorithm", "mesh_ring"], "plait compile mesh_ring --topology"),
        (["reduce", "-J", "missing/out.json"], "cannot be written"),
    ],
)
def test_a_wrong_call_gets_one_line(shell, args, message):
    result = shell.run("bench", *args, "--ranks", 2)
    assert (result.returncode, result.stdout) == (2, b"")
    [line] = result.stderr.decode().splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("collective", "options", "message"),
    [
        ("reduce", {"min_bytes": 16, "max_bytes": 8}, "last size must be at least 16"),
        ("reduce", {"factor": 1}, "at least 2"),
        ("reduce", {"iterations": 0}, "at least 1"),
        ("reduce", {"dtype": "real"}, "unknown type"),
        ("reduce", {"op": "mean"}, "unknown operator"),
        ("reduce", {"op": "bxor"}, "float32 has no operator bxor"),
        ("reduce", {"root": "first"}, "root first is not among"),
        ("reduce", {"algorithm": "ring"}, "has no algorithm 'ring'"),
        ("all_reduce", {"algorithm": "ring", "dtype": "int8", "op": "avg"}, "partial sums"),
        ("sendrecv", {"algorithm": "ring"}, "no algorithms"),
    ],
)
def test_a_sweep_refuses(collective, options, message):
    with pytest.raises(ValueError, match=message):
        Sweep(collective, **options).cases(3)


def test_sizes_are_rounded_to_whole_blocks_and_none_is_repeated():
    cases = Sweep("all_gather", min_bytes=0, max_bytes=100).cases(3)
    assert [(case.size, case.count) for case in cases] == [(0, 0), (12, 1), (24, 2), (60, 5)]
