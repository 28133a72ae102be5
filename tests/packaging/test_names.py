"""The dotted names in the docs need only `import plait`."""

import subprocess
import sys


def test_subpackages_load_on_first_use():
    script = "import plait; plait.msccl.MSCCLProgram; plait.topology.gpus.discover_gpus"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
