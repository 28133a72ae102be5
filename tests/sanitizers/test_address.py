"""Part of tests/runtime, with a plait._native built for AddressSanitizer and UBSan."""

import os
import subprocess
import sys

import pytest

from . import BUILD, ROOT

# Files of tests/runtime, and which of their tests. The others are long, count the process's memory
# or time, or add no native code to these.
PARTS = {
    "random_collectives": "3-automatic or 2-ll128 or 2-channels or 3-mixed or 2-fabric",
    "arguments": "",
    "array_kinds": "not pytorch",
    "layouts": "shm or tcp or never_written or stacked or outlive",
    "lists": "",
    "values": "not same_bits",
    "mail": "",
    "concurrency": "not nothing_outlives",
    "failures": "",
    "aftermath": "",
    "sealing": "",
    "tcp": "",
}


@pytest.fixture
def sanitized(tmp_path):
    """Runs Python. Returns its result and all reports, also from ranks that were meant to die."""
    log = f"log_path='{tmp_path / 'report'}'"
    settings = {
        "PYTHONPATH": str(BUILD),
        "LD_PRELOAD": str(BUILD / "libasan.so"),
        # Python frees little at its end, so leaks are for the fuzz target to find.
        "ASAN_OPTIONS": f"{log} detect_leaks=0 allocator_may_return_null=1",
        "UBSAN_OPTIONS": f"{log} print_stacktrace=1",
    }

    def run(*arguments):
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return result, "".join(report.read_text() for report in tmp_path.glob("report.*"))

    return run


def test_the_runtimes_tests_pass(sanitized):
    result, reports = sanitized(
        "-m",
        "pytest",
        "-q",
        "--durations=400",
        *(f"tests/runtime/test_{name}.py" for name in PARTS),
    )
    assert not reports, reports
    assert result.returncode == 0, result.stdout


def overrun(comm):
    import numpy as np

    comm.all_reduce(np.lib.stride_tricks.as_strided(np.ones(1000, np.int32), [1001]))


def overflow(comm):
    import ctypes

    from plait import _native

    ctypes.CDLL(_native.__file__).plait_canary_increment(2**31 - 1)


@pytest.mark.parametrize(
    ("fault", "report"),
    [("overrun", "heap-buffer-overflow"), ("overflow", "signed integer overflow")],
)
def test_a_fault_in_a_rank_is_reported(sanitized, fault, report):
    program = f"from tests import job; import {__name__} as m; job.run(2, m.{fault})"
    result, reports = sanitized("-c", program)
    assert result.returncode != 0 and report in reports, result.stdout + reports
