import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

from plait.bootstrap import root_address
from tests.support.shell import Shell

ROOT = Path(__file__).parents[2]


@pytest.fixture
def shell(tmp_path):
    with closing(Shell(tmp_path)) as shell:
        shell.deadline = 280
        paths = [shell.env["PYTHONPATH"], str(ROOT), os.getenv("PYTHONPATH")]
        shell.env |= {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "MASTER_ADDR": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        yield shell


@pytest.fixture
def python(shell):
    """Run a fresh interpreter, which must succeed and leave no process behind."""

    def run(*arguments, env=None):
        done = shell.run(*arguments, program=[sys.executable], env=env)
        assert done.returncode == 0, done.stderr.decode()
        return done

    return run


@pytest.fixture
def torchrun(python):
    def run(size, *arguments, env=None):
        with root_address.reserve() as port:
            place = ["--master-addr", "127.0.0.1", "--master-port", port.getsockname()[1]]
            return python(
                "-m", "torch.distributed.run", "--nproc-per-node", size, *place, *arguments, env=env
            )

    return run


@pytest.fixture
def on_ranks(python):
    """Call functions of one test module, in turn, on every rank of a "plait" process group."""

    def run(size, *functions, env=None):
        names = [function.__name__ for function in functions]
        python(
            "-m", "tests.frameworks.pytorch.ranks", size, functions[0].__module__, *names, env=env
        )

    return run
