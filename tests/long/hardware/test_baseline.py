"""The CUDA baseline: its own source adds rightly on the CPU, and compiles well for a GPU."""

import re

import pytest

from tests.long.hardware import baseline
from tests.long.hardware.arrays import Arrays, Draw
from tests.long.hardware.group import Group
from tests.long.hardware.speed import case_of
from tests.long.hardware.streams import ThreadStreams

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ranks", baseline.RANKS)
def test_sums_of_many_turns_in_a_row(ranks):
    library, streams = baseline.open_library(baseline.compile_library(None)), ThreadStreams(0)
    draw, sizes = Draw("cpu", ranks), [128, 10_112 * ranks, 1024, 128]
    with Group(streams, ranks) as group:
        for kernel in {each._replace(slice_bytes=2048) for each in baseline.KERNELS}:
            runner = baseline.Baseline(library, group, kernel, budget=2)
            calls = [Arrays(draw, case_of("all_reduce", ranks, size)) for size in sizes]
            group.run(list(map(runner.step, sizes, calls)))
            assert [arrays.faults() for arrays in calls] == [[]] * len(sizes), kernel


@pytest.mark.skipif(not baseline.find_nvcc(), reason="it needs nvcc")
def test_no_kernel_spills(capfd, monkeypatch, tmp_path):
    monkeypatch.setattr(baseline, "CACHE", tmp_path)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "--resource-usage")
    baseline.compile_library("sm_90")
    assert re.findall(r"(\d+) bytes stack frame", capfd.readouterr().err) == ["0"] * 12
