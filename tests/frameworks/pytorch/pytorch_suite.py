"""`python pytorch_suite.py SIZE REPORT [TEST ...]` runs PyTorch's general suite on "plait".

Without names, it runs every test that needs no GPU. REPORT gets each test's outcome as JSON.
"""

import inspect
import json
import multiprocessing
import os
import re
import sys
import unittest
from pathlib import Path

# The suite reads these as it is imported.
os.environ |= {
    "BACKEND": "plait",
    "WORLD_SIZE": sys.argv[1],
    "INIT_METHOD": f"file://{Path(sys.argv[2]).resolve()}.store",
}

from torch.testing._internal.common_distributed import DistTestCases

for feature in ("ddp", "subgroup"):
    DistTestCases.backend_feature[feature].add("plait")

from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

NEEDS_GPU = re.compile("skip_if_no_gpu|skip_if_lt_x_gpu|requires_nccl|def test_\\w*cuda")
SKIPPED_FOR_NAME = re.compile("requires backend|Only (MPI|gloo)|GLOO Batch", re.IGNORECASE)


class Plait(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # Spawning would import PyTorch again in every rank of every test.
        self._start_processes(multiprocessing.get_context("fork").Process)


def kind_of(name):
    test = getattr(Plait, name)
    source = inspect.getsource(test)
    head = source[: source.index(name) + len(name)]
    if NEEDS_GPU.search(head) or "@unittest.skip(" in head:  # The second is off for every backend.
        return None
    if not getattr(test, "__unittest_skip__", False):
        return "general"
    # Those of monitored_barrier expect Gloo's own groups, or its wording of errors.
    if SKIPPED_FOR_NAME.search(test.__unittest_skip_why__) and "monitored_barrier" not in name:
        return "named"
    return None


def run(name):
    getattr(Plait, name).__unittest_skip__ = False
    result = unittest.TestResult()
    unittest.TestSuite([Plait(name)]).run(result)
    problems = [text for _, text in result.errors + result.failures]
    return "\n".join(problems) or ("skipped" if result.skipped else "passed")


if __name__ == "__main__":
    names = sys.argv[3:] or unittest.TestLoader().getTestCaseNames(Plait)
    kinds = {name: kind for name in names if (kind := kind_of(name))}
    report = {name: {"kind": kind, "outcome": run(name)} for name, kind in kinds.items()}
    Path(sys.argv[2]).write_text(json.dumps(report))
