"""`python -m tests.frameworks.fx.fx_ranks SIZE BACKEND MODULE FUNCTION ...` checks every rank.

Starting PyTorch takes longer than most checks, so a test module runs all of its checks in one job.
Each leaves a file that holds its traceback, or nothing, and each is then reported as a test.
"""

import importlib
import os
import sys
import traceback
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
import torch.multiprocessing

from tests.support.shell import Shell

ROOT = Path(__file__).parents[3]


def join(store, rank=0, size=1, backend="plait"):
    """Make the default group anew. PyTorch then numbers the groups from "0" again."""
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group(
        backend,
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=60),
    )


class Checks(list):
    """A decorator that collects functions, to be run in the order of their definition."""

    def __init__(self, size=1, backend="plait"):
        self.size, self.backend = size, backend

    def __call__(self, function):
        self.append(function)
        return function

    def as_test(self):
        job = {}

        @pytest.mark.parametrize("name", [function.__name__ for function in self])
        def test(name, request, tmp_path_factory, soak):
            if not job:
                items = [each for each in request.session.items if each.obj is test]
                names = [each.callspec.params["name"] for each in items]
                job["folder"] = tmp_path_factory.mktemp("fx")
                job["end"] = self._run(job["folder"], tmp_path_factory.getbasetemp(), names, soak)
            for rank in range(self.size):
                outcome = job["folder"] / f"{name}.{rank}"
                if failure := outcome.read_text() if outcome.exists() else "it did not finish":
                    pytest.fail(f"rank {rank}: {failure}\n{job.get('end')}", pytrace=False)

        return test

    def _run(self, folder, shared, names, soak):
        with closing(Shell(folder)) as shell:
            shell.deadline = 480 * soak
            paths = [shell.env["PYTHONPATH"], str(ROOT), os.getenv("PYTHONPATH")]
            shell.env |= {
                "PYTHONPATH": os.pathsep.join(filter(None, paths)),
                "GLOO_SOCKET_IFNAME": "lo",
                "OMP_NUM_THREADS": "1",
                "SOAK": str(soak),
                "TORCHINDUCTOR_CACHE_DIR": str(shared / "inductor"),
                "TORCHINDUCTOR_COMPILE_THREADS": "1",
                # Probing for vector instructions, and their headers, would take most of the time.
                "ATEN_CPU_CAPABILITY": "default",
                "TORCHINDUCTOR_VEC_ISA_OK": "0",
            }
            arguments = [self.size, self.backend, self[0].__module__, *names]
            done = shell.run("-m", __name__, *arguments, program=[sys.executable])
        assert done.returncode == 0, done.stderr.decode()
        return done.stderr.decode()[-2000:]


def rank_main(rank, size, backend, functions):
    for function in functions:
        join(f"{function.__name__}.store", rank, size, backend)
        failure = ""
        try:
            function()
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
        Path(f"{function.__name__}.{rank}").write_text(failure)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    size, backend, name, *names = sys.argv[1:]
    module = importlib.import_module(name)
    arguments = int(size), backend, [getattr(module, each) for each in names]
    torch.multiprocessing.start_processes(rank_main, arguments, int(size), start_method="fork")
