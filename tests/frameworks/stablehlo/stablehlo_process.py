"""Runs a function in a process of its own.

A JAX backend starts threads that would break later forks of pytest's process, and the reference
interpreter aborts the process that it is in.
"""

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

DEADLINE = 240


def apart(module, function, *args, devices=1):
    """What `function` of the neighbouring `module` returns, with so many CPU devices."""
    flags = f"--xla_force_host_platform_device_count={devices}"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "exchange"
        path.write_bytes(pickle.dumps(args))
        done = subprocess.run(
            [sys.executable, "-m", __name__, f"{__package__}.{module}", function, path],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags},
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
        assert done.returncode == 0, done.stderr[-6000:]
        return pickle.loads(path.read_bytes())


if __name__ == "__main__":
    module, function, path = *sys.argv[1:3], Path(sys.argv[3])
    call = getattr(importlib.import_module(module), function)
    path.write_bytes(pickle.dumps(call(*pickle.loads(path.read_bytes()))))
