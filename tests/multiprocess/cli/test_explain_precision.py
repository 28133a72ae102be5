"""`plait explain` with `--precision` and PLAIT_PRECISION."""

from importlib import import_module
from itertools import product

import numpy as np
import pytest

from plait.bench.dtypes import find_dtype
from plait.planner.quantization import QUANTIZABLE
from tests.multiprocess.cli.test_explain import explain, explained, no_settings  # noqa: F401
from tests.support import job

SLOW = ("--hosts", 2, "--gbits", 1, "--bytes", "16M")


@pytest.mark.parametrize(
    ("setting", "call", "precision", "reason"),
    [
        ("fp8", ["all_reduce", *SLOW], "fp8", "allows it and it is predicted to be 3."),
        ("fp8", ["all_reduce"], "exact", "which is no gain"),
        ("fp8", ["all_reduce", *SLOW, "--bytes", 8], "exact", "this short"),
        ("fp8", ["all_reduce", *SLOW, "--dtype", "int32"], "exact", "not int32"),
        ("fp8", ["all_gather", *SLOW], "exact", "names no precision for all_gather"),
        ("fp8", ["broadcast", *SLOW], "exact", "not broadcast"),
        ("fp8", ["all_reduce", "--ranks", 1], "exact", "one rank"),
        ("fp8", ["all_reduce", *SLOW, "--precision", "exact"], "exact", "--precision says so"),
        ("all_gather=int8", ["all_gather", *SLOW], "int8", "allows it"),
        ("bf16", ["all_reduce", *SLOW, "--dtype", "half"], "exact", "no shorter than float16"),
        ("", ["all_to_all", "--precision", "int8"], "int8", "--precision forces it"),
    ],
)
def test_it_says_whether_and_why(monkeypatch, setting, call, precision, reason):
    monkeypatch.setenv("PLAIT_PRECISION", setting)
    report = explained(*call)
    assert report["precision"] == precision and reason in report["precision_reason"]
    assert bool(report["verdict"]["quantisations"]) == (precision != "exact")
    assert f"\n{report['precision_reason']}\n" in explain(*call).stdout


def test_reproducible_sums_stay_exact(monkeypatch, capfd):
    monkeypatch.setenv("PLAIT_REPRODUCIBLE", "1")
    monkeypatch.setenv("PLAIT_PRECISION", "fp8,all_gather=fp8")
    assert "PLAIT_REPRODUCIBLE is set" in explained("all_reduce", *SLOW)["precision_reason"]
    assert explained("all_gather", *SLOW)["precision"] == "fp8"
    assert explain("all_reduce", "--precision", "fp8").exit_code == 2
    assert "PLAIT_REPRODUCIBLE is set" in capfd.readouterr().err


@pytest.mark.parametrize("layout", [(), SLOW])
def test_the_schedule_and_the_stages_are_the_quantized_ones(layout):
    report = explained("all_reduce", *layout, "--precision", "fp8", "--schedule", "--stages")
    assert report["verdict"]["quantisations"] in (1, 2)
    assert report["stages"]["quantize"] == report["schedule"] and "quantized" in report["schedule"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (["reduce", "--precision", "fp8"], "not reduce"),
        (["all_reduce", "--precision", "fp8", "--dtype", "int32"], "not int32"),
        (["all_reduce", "--precision", "fp4"], "choose from fp8,"),
    ],
)
def test_a_wrong_call_gets_one_line(capfd, call, message):
    assert explain(*call).exit_code == 2
    [line] = capfd.readouterr().err.splitlines()
    assert message in line


CALLS = list(product(QUANTIZABLE, ("float32", "bfloat16"), (64, 40_000, 4 << 20)))


def quantized_calls(comm):
    found = []
    for collective, name, size in CALLS:
        dtype, method = find_dtype(name), getattr(comm, collective)
        count = size // dtype.itemsize // (comm.size if collective == "all_gather" else 1)
        x = np.random.default_rng(comm.rank).standard_normal(count).astype(dtype)
        found.append(method(x.copy()).tobytes() != method(x, precision="exact").tobytes())
    return comm.internal.topology, found


def test_it_agrees_with_a_job(cluster, monkeypatch):
    monkeypatch.setenv("PLAIT_PRECISION", setting := "fp8,all_gather=bf16,all_to_all=int8")
    places = [cluster.host(), cluster.host()]
    (topology, found), _ = job.run(
        2, quantized_calls, env={"PLAIT_PRECISION": setting}, places=places
    )
    # The options cannot describe hosts that share one machine's cores.
    monkeypatch.setattr(import_module("plait.cli.explain"), "_topology", lambda *_: topology)
    said = [
        explained(collective, "--ranks", 2, "--dtype", name, "--bytes", size)["precision"]
        != "exact"
        for collective, name, size in CALLS
    ]
    assert said == found and any(found) and not all(found)
