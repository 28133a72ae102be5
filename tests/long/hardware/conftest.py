import sys
from pathlib import Path

import pytest

from tests.support.shell import Shell

ROOT = Path(__file__).resolve().parents[3]


class Python(Shell):
    """Starts this interpreter where it finds `tests`."""

    def __init__(self, folder):
        super().__init__(folder)
        self.env["PYTHONPATH"] += f":{ROOT}"
        self.deadline = 280

    def start(self, *args, program=(sys.executable,), **options):
        return super().start(*args, program=program, **options)


@pytest.fixture
def python(tmp_path):
    yield (shell := Python(tmp_path))
    shell.close()
