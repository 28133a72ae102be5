"""PyTorch's own tests of a backend, from the installed wheel."""

import json
from collections import Counter

import pytest

from tests.frameworks.pytorch import spellings


@pytest.mark.long
@pytest.mark.pytorch_suite
@pytest.mark.timeout(900)
def test_the_general_suite_passes(shell, python):
    shell.deadline = 420

    def run(size, *names):
        python("-m", "tests.frameworks.pytorch.pytorch_suite", size, f"{size}.json", *names)
        return json.loads((shell.folder / f"{size}.json").read_text())

    report = run(2)
    # The tests of subgroups skip themselves in a smaller world.
    report |= run(8, *(name for name, test in report.items() if test["outcome"] == "skipped"))
    if spellings.HAS_BACKEND:  # DDP's logger, in C++, has one name for all third-party backends.
        logged = report["test_ddp_logging_data_cpu"]
        assert "'custom' != 'plait'" in logged["outcome"]
        logged["outcome"] = "passed"
    assert not {name: test for name, test in report.items() if test["outcome"] != "passed"}
    kinds = Counter(test["kind"] for test in report.values())
    assert kinds["general"] >= 80 and kinds["named"] >= 36
