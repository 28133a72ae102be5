"""What the tests of the examples that train have in common."""

import re
import sys

from plait.bootstrap import root_address
from tests.support.shell import ROOT

EXAMPLES = ROOT / "examples/frameworks"

# Of the examples' model, which maps 16 features to 64 and back.
WEIGHTS = 2 * 16 * 64 + 64 + 16

LOCAL_AND_QUIET = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
    "TORCHFT_USE_OTEL": "false",
}


def python(shell, *arguments, env=None):
    """Returns what the program has printed. It must succeed, and leave no process behind."""
    shell.deadline = 280
    done = shell.run(*arguments, program=[sys.executable], env=LOCAL_AND_QUIET | (env or {}))
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def torchrun(shell, size, *arguments, env=None):
    with root_address.reserve() as port:
        place = ["--master-addr", "127.0.0.1", "--master-port", port.getsockname()[1]]
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", size, *place]
        return python(shell, *launcher, *arguments, env=env)


def losses_in(output):
    """By step."""
    found = {int(n): float(loss) for n, loss in re.findall(r"step (\d+): loss ([\d.]+)", output)}
    assert found, output
    return found
