import sys

import pytest

from plait.bootstrap import root_address


@pytest.fixture
def shell(shell):
    shell.deadline = 280
    shell.env |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return shell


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
def on_ranks(tmp_path):
    """Call functions in turn, with the rank and the size, on every rank of a "plait" group."""
    from tests.frameworks.pytorch import ranks  # JAX's tests need no PyTorch.

    def run(size, *functions, **options):
        ranks.run(tmp_path, size, ranks.call_in_turn, size, functions, **options)

    return run
