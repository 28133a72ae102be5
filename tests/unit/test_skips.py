import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize(("reason", "status"), [("this CPU lacks wings", 0), ("no Slurm", 1)])
def test_only_a_listed_skip_passes(tmp_path, reason, status):
    (tmp_path / "test_it.py").write_text(f"import pytest\ndef test(): pytest.skip({reason!r})")
    options = ["-p", "tests.conftest", "-n", "1", f"--allowed-skips={ROOT}/.ci/allowed-skips"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, reason in done.stdout) == (status, bool(status)), done.stdout
