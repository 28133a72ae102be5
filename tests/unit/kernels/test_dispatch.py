"""Which kernels exist, which are chosen, and that the instruction sets stay apart."""

import platform
import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tests.unit.kernels import cases, quantized_cases
from tests.unit.kernels.driver import OPERATORS, TYPES, Driver, instruction_sets
from tests.unit.kernels.reference import KERNELS

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="about x86-64 builds")


def output_of(tool: str, *arguments: str | Path) -> str:
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    return subprocess.check_output([tool, *arguments], text=True)


def check_every_codec(kernels: Driver) -> None:
    for type_, precision in quantized_cases.CODECS:
        sources = quantized_cases.ordinary(cases.generator(), type_, precision, 301, "pn")
        quantized_cases.check(kernels, type_, precision, sources)


def test_exactly_the_meaningful_kernels_exist(kernels: Driver) -> None:
    empty = np.empty((2, 0), np.uint8)
    found = [
        (type_, op)
        for type_ in TYPES
        for op in OPERATORS
        if kernels.call(type_, op, empty, [0, 1], [0]) is not None
    ]
    assert found == KERNELS


def test_find_kernel_serves_the_best_set(host_build: Path) -> None:
    served, usable = instruction_sets(host_build / "driver")
    assert served == usable[0]
    with closing(Driver(host_build / "driver", "best")) as best:
        for type_, op in KERNELS:
            cases.check(best, type_, op, cases.ordinary(best, cases.generator(), type_, 3, 301))


def test_find_codec_serves_every_codec(host_build: Path) -> None:
    with closing(Driver(host_build / "driver", "best")) as best:
        check_every_codec(best)


@x86_only
@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["qemu64", "max,-avx2", "max,-f16c"])
def test_an_older_cpu_runs_the_same_build(host_build: Path, cpu: str) -> None:
    command = ("qemu-x86_64", "-cpu", cpu, host_build / "driver")
    assert output_of(*command).split() == ["baseline", "baseline"]
    with closing(Driver(*command, "best")) as older:
        for type_, op in KERNELS:
            cases.check(older, type_, op, cases.ordinary(older, cases.generator(), type_, 3, 301))
        check_every_codec(older)


@x86_only
@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_wide_code_is_reached_only_through_dispatch(host_build: Path, name: str) -> None:
    """A shared inline function or a static initialiser would run it on CPUs that lack the set."""
    sources = Path(__file__).parents[3] / "native" / "kernels"
    built = host_build.glob(f"**/plait_kernels_{name}.dir/*.o")
    objects = [each for each in built if (sources / each.stem).exists()]  # A rename leaves one.
    symbols = output_of("nm", "--defined-only", "--demangle", *objects)
    exported = re.findall(r"^\w+ [A-Zu] ([^(\n]+)", symbols, re.MULTILINE)
    entries = ("copy", "select", "select")  # One selects kernels, and one codecs.
    assert sorted(exported) == [f"plait::kernels::{entry}_{name}" for entry in entries]
    assert "_GLOBAL__sub_I" not in symbols


@x86_only
def test_no_multiplication_is_fused(host_build: Path) -> None:
    """This reaches the sets that this CPU cannot run."""
    code = output_of("objdump", "--disassemble", host_build / "kernels" / "libplait_kernels.a")
    assert "vmulps" in code
    assert not re.search(r"\bvfn?m(add|sub)", code)
