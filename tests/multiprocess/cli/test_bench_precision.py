"""`plait bench` and `plait tune` with a precision."""

import json
from itertools import product

import numpy as np
import pytest
from typer.testing import CliRunner

from plait.bench import Sweep, measure, report, tuner
from plait.bench.dtypes import find_dtype
from plait.bench.lossy import Bounded
from plait.cli import app
from plait.planner.quantization import QUANTIZABLE
from plait.settings import read_settings
from tests.multiprocess.cli.test_bench import BRIEF, table
from tests.multiprocess.cli.test_explain import no_settings  # noqa: F401
from tests.support import job
from tests.unit.kernels.quantized_reference import quantized

ERRORS = {"fp8": 0.04, "int8": 0.012, "bf16": 0.004}


def test_the_error_stands_beside_the_speed(shell):
    options = ["-b", "64K", "-e", "64K", "--precision", "fp8", "-J", "out.json", *BRIEF]
    result = shell.run("bench", "all_reduce", "--ranks", 2, *options)
    assert (result.returncode, result.stderr) == (0, b"")
    text = " ".join(result.stdout.decode().split())
    assert "precision fp8," in text and 2 * " time algbw busbw #wrong error" in text
    saved = json.loads((shell.folder / "out.json").read_text())
    assert (saved["precision"], saved["forced"], saved["wrong"]) == ("fp8", True, 0)
    [row], [record] = table(result), saved["results"]
    for cell, timing in [(row[9], record["out_of_place"]), (row[14], record["in_place"])]:
        assert 0.02 < timing["error"] == pytest.approx(float(cell), rel=0.01)
        assert timing["error"] < ERRORS["fp8"]
        assert timing["algbw"] == pytest.approx(65536 / timing["seconds"] / 1e9)


def once(collective, size, **options):
    return Sweep(collective, size, size, iterations=1, warmups=0, **options)


def everything_covered(comm):
    for collective, (precision, most) in zip(QUANTIZABLE, [*ERRORS.items()] * 2, strict=False):
        sweep = once(collective, 100_000, dtype="all", op="all", precision=precision)
        rows = list(measure(comm, sweep))
        assert {row.case.dtype.name for row in rows} == {"float32", "bfloat16", "float16"}
        assert report.count_wrong(rows) == 0
        assert all(timing.error < most for row in rows for timing in row.timings)
        assert rows[-1].out_of_place.error > most / 10
    [empty] = measure(comm, once("all_gather", 0, precision="fp8"))
    assert (empty.in_place.wrong, empty.in_place.error) == (0, None)


def test_right_results_pass_across_a_hierarchy():
    job.run(4, everything_covered, env=job.two_hosts)


def under_the_setting(comm):
    def reported(collective, size=4 << 20, **options):
        sweep = once(collective, size, **options)
        rows = list(measure(comm, sweep))
        assert report.count_wrong(rows) == 0
        return report.document(sweep, comm.size, rows)

    long, short = (reported("all_reduce", size) for size in (4 << 20, 16))
    assert (long["precision"], long["forced"]) == ("int8", False)
    assert short["results"][0]["in_place"]["error"] < 1e-6
    assert 1e-3 < long["results"][0]["in_place"]["error"] < ERRORS["int8"]
    mixed = reported("all_reduce", 64, op="all")["results"]
    assert {row["op"] for row in mixed if row["precision"]} == {"sum", "avg"}
    for exact in (
        reported("all_reduce", dtype="int32"),
        reported("all_reduce", op="max"),
        reported("all_reduce", precision="exact"),
        reported("all_gather"),
        reported("broadcast", precision="exact"),
    ):
        assert "precision" not in str(exact) and "error" not in str(exact)

    fraction = np.float32(1 + 2**-20)
    memory = [np.empty(1 << 20, np.float32) for _ in range(2)]
    contest = tuner._Contest(comm, "all_reduce", memory)
    for choice in set(contest._twins.values()):
        memory[0][:] = fraction
        assert (contest._call(4 << 20, choice)() == 2 * fraction).all()
    assert tuner.tune(comm, ["reduce_scatter"], max_bytes=32)


def test_the_setting_adds_errors_where_it_applies_and_leaves_tuning_exact(cluster, tmp_path):
    (path := tmp_path / "table.json").touch()
    env = {"PLAIT_PRECISION": "int8", "PLAIT_TUNING": str(path)}
    job.run(2, under_the_setting, env=env, places=[cluster.host(), cluster.host()])


@pytest.mark.parametrize("ranks", [2, 40])
def test_the_bound_admits_the_worst_right_result_and_no_lost_term(ranks):
    cases = product(("float32", "bfloat16", "float16"), ERRORS, ("sum", "avg"))
    for name, precision, op in cases:
        dtype, everyone, divisor = find_dtype(name), range(ranks), ranks if op == "avg" else 1
        values, terms = Bounded(dtype, op, ranks, 1, precision), np.empty((ranks, 2048), dtype)
        for rank in everyone:
            values.fill(terms[rank], rank, 5)
        sent = quantized(terms, dtype, precision).astype(dtype)
        right, lacking = (
            quantized(sum(some[1:], some[0]).astype("f4") / divisor, dtype, precision).astype(dtype)
            for some in (sent, sent[1:])
        )
        assert values.count_wrong(right, everyone, 5) == 0
        assert values.count_wrong(lacking, everyone, 5) >= 0.99 * np.count_nonzero(terms[0])
        assert values.count_wrong(np.roll(right, 32), everyone, 5) > 1024
        values.poison(right, everyone, 5)
        assert values.count_wrong(right, everyone, 5) == 2048


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["all_reduce", "-d", "int32"], "not int32"),
        (["all_reduce", "-d", "all", "-o", "max"], "for sum and avg, not max"),
        (["broadcast"], "not broadcast"),
        (["all_reduce", "--precision", "fp4"], "choose from fp8,"),
    ],
)
def test_what_a_precision_does_not_cover_is_a_wrong_call(capfd, args, message):
    result = CliRunner().invoke(app, ["bench", "--ranks", "2", "--precision", "fp8", *args])
    assert (result.exit_code, result.stdout) == (2, "")
    [line] = capfd.readouterr().err.splitlines()
    assert message in line


def test_reproducible_sums_have_no_precision():
    settings = read_settings({"PLAIT_REPRODUCIBLE": "1", "PLAIT_PRECISION": "fp8"})
    assert report.precision_of(Sweep("all_reduce").cases(2, settings)) is None
    with pytest.raises(ValueError, match="PLAIT_REPRODUCIBLE is set"):
        Sweep("all_reduce", precision="fp8").cases(2, settings)
