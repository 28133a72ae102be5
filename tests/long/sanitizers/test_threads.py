"""The engine under ThreadSanitizer. threads/scenarios.cpp has what the ranks do."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from plait.topology import Topology
from tests.long.sanitizers import BUILD, plans

HOSTS = {"shm": (0, 0, 0), "tcp": (0, 1, 2), "mixed": (0, 0, 1, 1)}
SLICE = 64 << 10  # The least with which a loan is pulled.
SCENARIOS = [
    "collectives",
    "background",
    "rows_of_calls",
    "workers",
    "abort_with_workers",
    "transposes",
    "p2p",
    "several_threads",
    "several_groups",
    "late_rank",
    "abort",
    "abort_with_loans",
    "other_length",
    "other_algorithm",
    "stall",
    "close_under_waiters",
    "observed_several_threads",
    "observed_several_groups",
    "observed_late_rank",
    "observed_abort",
    "observed_close_under_waiters",
]

# Without `io_sync=0`, a doorbell or a socket would count as an order between two ranks.
OPTIONS = (
    "halt_on_error=1 io_sync=0 atexit_sleep_ms=0 second_deadlock_stack=1 "
    f"suppressions='{Path(__file__).parent / 'threads/suppressions.txt'}'"
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("threads")

    @functools.cache
    def script(transport):
        topology = Topology(HOSTS[transport])
        (folder / transport).write_text(plans.text(topology, plans.candidates(topology), SLICE))
        return folder / transport

    @functools.cache
    def library(rank):
        return shutil.copy(BUILD / "librank.so", folder / f"rank{rank}.so")

    def run(transport, scenario, weakened="nothing", **variables):
        libraries = map(library, range(len(HOSTS[transport])))
        return subprocess.run(
            [BUILD / "threads", script(transport), scenario, weakened, *libraries],
            env=os.environ | {"TSAN_OPTIONS": OPTIONS} | variables,
            capture_output=True,
            text=True,
            timeout=240,
        )

    return run


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("transport", HOSTS)
def test_there_is_no_race(run, transport, scenario):
    result = run(transport, scenario)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("scenario", ["several_threads", "observed_several_groups"])
def test_there_is_no_race_with_tls(run, scenario):
    result = run("tcp", scenario, ENCRYPT="1")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("scenario", ["collectives", "p2p"])
@pytest.mark.parametrize("flag", ["slot", "consumed"])
def test_a_flag_stored_without_release_is_reported(run, flag, scenario):
    result = run("shm", scenario, weakened=flag)
    assert result.returncode != 0 and "ThreadSanitizer: data race" in result.stderr, result.stderr
