"""The stages whose ranks are processes: a selection of the GPU tests, or with --all the whole.

Other arguments are pytest's.
"""

import faulthandler
import os
import signal
import sys

import pytest

from tests.multiprocess.gpu.ranks import ON_GPU

FOLDER = "tests/multiprocess/gpu"

# What only separate processes show, the most basic first, in case time runs out.
SELECTION = [
    "test_mapping.py",
    "test_faults.py::test_a_slow_peer_is_no_fault",
    "test_streams.py::test_calls_are_in_stream_order",
    "test_streams.py::test_a_graph_is_replayed",
    "test_faults.py::test_a_peer_that_never_comes[killed-PeerLostError-rank 1 left while call]",
    "test_frameworks.py::test_training",
    "test_streams.py::test_many_calls_in_a_row",
    "test_streams.py::test_a_communicator_gives_its_memory_back",
    "test_frameworks.py::test_calls",
]
TEST_SECONDS = 60  # So that one test that hangs leaves time for the others.


class FailuresAtOnce:
    """pytest explains failures at its end, which the stage's limit may never let it reach."""

    def pytest_runtest_logreport(self, report):
        if report.failed:
            print(f"\n{report.longreprtext}\n{report.capstdout}{report.capstderr}", flush=True)


def main():
    faulthandler.register(signal.SIGTERM, chain=True)
    given = [each for each in sys.argv[1:] if each != "--all"]
    arguments = ["--verbose", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    if "--all" in sys.argv:
        arguments += [FOLDER, f"--ignore={FOLDER}/test_choice.py"]  # That needs no device.
    else:
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Some take seconds to import.
        arguments += ["-p", "pytest_timeout", *(f"{FOLDER}/{name}" for name in SELECTION)]
        # `make test` runs the others in the interpreter anyway. They are still looked for.
        arguments += [f"--timeout={TEST_SECONDS}"] if ON_GPU else ["-k", "test_mapping"]
    sys.exit(pytest.main([*arguments, *given], [FailuresAtOnce()]))


if __name__ == "__main__":
    main()
