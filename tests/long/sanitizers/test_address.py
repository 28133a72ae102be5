"""Part of tests/multiprocess, with a plait._native built for AddressSanitizer and UBSan."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest

from plait import _native
from tests.long.sanitizers import BUILD, ROOT

# Of tests/multiprocess. The rest is long, needs namespaces, or adds no native code.
TESTS = [
    "calls/test_arguments.py",
    "calls/test_array_kinds.py",
    "calls/test_layouts.py",
    "calls/test_lists.py",
    "calls/test_values.py",
    "calls/test_dynamic_counts.py",
    "calls/test_precision.py::test_in_place_strided_shared_uneven_and_listed",
    "calls/test_p2p.py",
    "transports/test_p2p_loans.py",
    "calls/test_concurrency.py",
    "faults/test_failures.py",
    "faults/test_aftermath.py",
    "transports/test_zero_copy.py",
    "transports/test_tcp.py",
    "transports/test_tls.py",
    "transports/test_shared_listener.py",
    "transports/test_encryption.py::test_nothing_is_left_in_the_buffers_of_tls",
    "faults/test_races.py",
    "lifetime/test_freeing.py",
    "faults/test_shrink.py::test_the_survivors_go_on",
    "faults/test_stalls.py::test_ranks_that_both_receive_are_shown_doing_so",
    "faults/test_status.py::test_visitors_that_say_nothing_or_nonsense_hold_up_nobody",
    *(
        f"calls/test_random_collectives.py::test_random_calls_with_every_algorithm_forced[{label}]"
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
    tests = [f"tests/multiprocess/{name}" for name in TESTS]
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
    program = f"from tests.support import job; import {__name__} as m; job.run(2, m.{fault})"
    result, reports = sanitized("-c", program, symbolize=False)
    assert result.returncode != 0 and report in reports, result.stdout + reports
