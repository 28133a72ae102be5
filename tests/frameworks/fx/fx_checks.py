"""Runs a module's checks in one job, since they share PyTorch's caches, and reports each alone."""

import traceback

import pytest

from tests.frameworks.pytorch import ranks


class Checks(list):
    """A decorator that collects functions, to be run in the order of their definition."""

    def __init__(self, size=1):
        self.size = size

    def __call__(self, function):
        self.append(function)
        return function

    def as_test(self):
        failures = []  # By rank, and then by check.

        @pytest.mark.parametrize("check", self, ids=lambda check: check.__name__)
        def test(check, request, tmp_path, soak):
            if not failures:
                items = [each for each in request.session.items if each.obj is test]
                checks = [each.callspec.params["check"] for each in items]
                failures.append(dict.fromkeys(checks, "the job failed: see its first test"))
                failures[:] = ranks.run(
                    *(tmp_path, self.size, _try_each, self.size, checks),
                    env={"SOAK": str(soak)},
                    deadline=280 * soak,
                    preload=ranks.WITH_COMPILER,
                )
            for rank, own in enumerate(failures):
                if check in own:
                    pytest.fail(f"rank {rank}: {own[check]}", pytrace=False)

        return test


def _try_each(rank, size, checks):
    failures = {}
    for check in checks:
        ranks.join(f"{check.__name__}.store", rank, size)
        try:
            check()
        except (Exception, pytest.fail.Exception):
            failures[check] = traceback.format_exc()
    return failures
