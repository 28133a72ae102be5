import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.cli.shell import Shell


@pytest.fixture
def shell(tmp_path):
    with closing(Shell(tmp_path)) as shell:
        shell.env |= {
            "MASTER_ADDR": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        yield shell


@pytest.fixture
def python(shell):
    """Run a fresh interpreter, which must succeed and leave no process behind."""

    def run(*arguments):
        done = shell.run(*arguments, program=[sys.executable])
        assert done.returncode == 0, done.stderr.decode()
        return done

    return run


@pytest.fixture
def on_ranks(python):
    """Call functions of one test module, in turn, on every rank of a "plait" process group."""

    def run(size, *functions):
        names = [function.__name__ for function in functions]
        python(
            Path(__file__).with_name("ranks.py"), size, functions[0].__code__.co_filename, *names
        )

    return run
