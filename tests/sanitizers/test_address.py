"""Part of tests/runtime, with a plait._native built for AddressSanitizer and UBSan."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest

from plait import _native
from tests.sanitizers import BUILD, ROOT

# Of tests/runtime. The rest is long, needs namespaces, or runs no native code that these do not.
TESTS = [
    "test_arguments.py",
    "test_array_kinds.py",
    "test_layouts.py",
    "test_lists.py",
    "test_values.py",
    "test_routing.py",
    "test_precision.py::test_in_place_strided_shared_uneven_and_listed",
    "test_mail.py",
    "test_lent_mail.py",
    "test_concurrency.py",
    "test_failures.py",
    "test_aftermath.py",
    "test_sealing.py",
    "test_tcp.py",
    "test_races.py",
    "test_freeing.py",
    "test_shrink.py::test_the_survivors_go_on",
    "test_stalls.py::test_ranks_that_both_receive_are_shown_doing_so",
    "test_status.py::test_visitors_that_say_nothing_or_nonsense_hold_up_nobody",
    *(
        f"test_random_collectives.py::test_random_calls_with_every_algorithm_forced[{label}]"
        for label in ("2-ll128", "2-channels", "2-fabric", "3-mixed")
    ),
]
EXCEPT = [
    "slow or same_bits or keep_their_order or 3-tcp or tensor or in_use_travel",
    "(fabric or mixed) and not random_calls",
    "a_wait_that_times_out",  # It gives a rank half a second to plan a call.
    "not_kept_for_ever",  # The sanitizer holds on to what is freed.
]


@pytest.fixture
def sanitized(tmp_path):
    """Runs Python. Returns its result and all reports, also from ranks that were meant to die."""

    def run(*arguments, symbolize=True):
        common = f"log_path='{tmp_path / 'report'}' symbolize={int(symbolize)}"
        settings = {
            "PYTHONPATH": str(BUILD),
            "LD_PRELOAD": str(BUILD / "libasan.so"),
            # Python frees little at its end, so leaks are for the fuzz target to find.
            "ASAN_OPTIONS": f"{common} detect_leaks=0 allocator_may_return_null=1",
            "UBSAN_OPTIONS": f"{common} print_stacktrace=1",
        }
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


@pytest.mark.timeout(900)
def test_the_runtimes_tests_pass(sanitized):
    chosen = f"not ({' or '.join(EXCEPT)})"
    tests = [f"tests/runtime/{name}" for name in TESTS]
    result, reports = sanitized("-m", "pytest", "-q", "--durations=20", "-k", chosen, *tests)
    print(result.stdout)
    assert not reports, reports
    assert result.returncode == 0


def overrun(comm):
    comm.all_reduce(np.lib.stride_tricks.as_strided(np.ones(1000, np.int32), [1001]))


def overflow(comm):
    ctypes.CDLL(_native.__file__).plait_canary_increment(2**31 - 1)


@pytest.mark.parametrize(
    ("fault", "report"),
    [("overrun", "heap-buffer-overflow"), ("overflow", "signed integer overflow")],
)
def test_a_fault_in_a_rank_is_reported(sanitized, fault, report):
    program = f"from tests import job; import {__name__} as m; job.run(2, m.{fault})"
    result, reports = sanitized("-c", program, symbolize=False)
    assert result.returncode != 0 and report in reports, result.stdout + reports
