"""What the vLLM plug-in does before it needs vLLM. tests/stacks/test_vllm.py has the rest."""

import sys
import tomllib

import pytest

from tests.support.shell import ROOT

POINTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
LOAD = f"import pkgutil; pkgutil.resolve_name({POINTS['vllm.general_plugins']['plait']!r})()"


def load(shell, value, source=LOAD):
    setting = {} if value is None else {"PLAIT_VLLM": value}
    return shell.run("-c", source, program=[sys.executable], env=setting, text=True)


@pytest.mark.parametrize("value", [None, "", "0", " Off "])
def test_unasked_it_changes_and_imports_nothing(shell, value):
    source = f"""
import os, pkgutil, sys, plait
before, loaded = dict(os.environ), set(sys.modules)
{LOAD}
assert os.environ == before
assert not loaded & {{"numpy", "torch"}}
print(*sorted(sys.modules.keys() - loaded))
"""
    done = load(shell, value, source)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "plait.integrations plait.integrations.vllm\n"


def test_a_bad_value_is_an_error(shell):
    done = load(shell, "maybe")
    assert done.returncode == 1
    assert "PLAIT_VLLM is 'maybe', but must be 0 or 1" in done.stderr


@pytest.mark.parametrize(
    ("version", "complaint"),
    [
        ("0.9.2", "does not work with vLLM 0.9.2. Install vLLM 0.32 to"),
        ("1.0.0", "needs vllm.config.ParallelConfig, which vLLM 1.0.0 lacks. Install"),
    ],
)
def test_a_vllm_that_does_not_fit_is_refused(shell, version, complaint):
    (shell.folder / "vllm.py").write_text(f"__version__ = {version!r}")
    done = load(shell, "1")
    assert done.returncode == 1
    assert f"ImportError: PLAIT_VLLM {complaint}" in done.stderr
