"""Runs the tests that depend on PyTorch's version, on each PyTorch that is named.

    python tests/frameworks/pytorch/torch_matrix.py 2.10.0 ~/other/bin/python [-- PYTEST ARGUMENTS]

A version is installed under build/torch/: conda-forge's CPU build if micromamba is at hand, since
that is a quarter of the size, and otherwise PyPI's. An interpreter's environment is used as it is,
and is not changed. Plait is built once for each version of Python.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
HOME = ROOT / "build" / "torch"

NEEDED = ("numpy", "ml_dtypes", "typer", "rich", "pytest", "pytest_timeout", "xdist", "expecttest")
PACKAGES = [name.replace("xdist", "pytest-xdist") for name in NEEDED]
ON_CONDA_FORGE = ("2.8.0", "2.9.1", "2.10.0", "2.12.1")

ANY_VERSION = [
    "tests/frameworks/pytorch/test_torch_versions.py",
    "tests/multiprocess/calls/test_array_kinds.py::test_pytorch_tensors",
]
BACKEND = [
    *sorted(map(str, ROOT.glob("tests/frameworks/pytorch/test_torch*.py"))),
    "tests/frameworks/training",
]
PYTORCHS_SUITE = ["tests/frameworks/pytorch/test_pytorch_suite.py"]
GPU_PATH = ["tests/multiprocess/gpu/test_frameworks.py", "tests/multiprocess/gpu/test_host_path.py"]
FX_PASS = sorted(map(str, ROOT.glob("tests/frameworks/fx/test_fx_*.py")))

SURVEY = """
import json, runpy, sys
from importlib.util import find_spec

compat = runpy.run_path(sys.argv[1])
version = compat["version"]() if find_spec("torch") else ()
print(json.dumps({
    "abi": sys.implementation.cache_tag + sys.abiflags,
    "missing": [name for name in sys.argv[2:] if not find_spec(name)],
    "backend": version >= compat["MIN_FOR_BACKEND"],
    "compile": version >= compat["MIN_FOR_COMPILE"],
    "suite": version >= (2, 13),  # Earlier ones lack some of its tests.
    "triton": bool(find_spec("triton")),
}))
"""

_built = {}  # By ABI, the folder that holds Plait.


def pip_install(python, *arguments, env=None):
    command = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*command, *arguments], check=True, env=env)


def make_environment(python, folder, *requirements):
    if not (folder / "bin" / "pip").exists():
        subprocess.run([python, "-m", "venv", folder], check=True)
    pip_install(folder / "bin" / "python", *requirements)
    return folder / "bin" / "python"


def interpreter_for(target):
    if not re.fullmatch(r"\d+(\.\d+)+", target):
        return os.path.abspath(target) if os.sep in target else target
    folder = HOME / target
    if target in ON_CONDA_FORGE and shutil.which("micromamba") and not folder.exists():
        python = "python={}.{}".format(*sys.version_info)
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", folder]
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run([*create, *channel, python, f"pytorch={target}=cpu*", "pip"], check=True)
    # The interpreter of Triton 3.6 fails with a newer NumPy.
    return make_environment(sys.executable, folder, f"torch=={target}", "numpy<2.4", *PACKAGES)


def build_plait(python, abi):
    if abi not in _built:
        folder = HOME / abi
        builder, objects = ROOT / ".venv/bin/python", ROOT / "build/native"  # Of `make build`.
        if not any(objects.glob(f"**/_native.{abi}-*.so")):
            requirements = ("-r", ROOT / "requirements/build.txt")
            builder = make_environment(python, folder / "tools", *requirements)
            objects = folder / "native"
        path = f"{builder.parent}{os.pathsep}{os.environ['PATH']}"
        pip_install(
            builder,
            *("--no-build-isolation", "--no-deps", "--upgrade", "--target", folder / "packages"),
            *(f"--config-settings=build-dir={objects}", ROOT),
            env=os.environ | {"PATH": path, "REQUIRE_PLAIT_ENGINE": "1"},
        )
        _built[abi] = folder / "packages"
    return _built[abi]


def check(target, is_quick, pytest_arguments):
    """Returns the outcome in words."""
    python = interpreter_for(target)
    compat = ROOT / "src/plait/integrations/torch/_compat.py"
    survey = [python, "-c", SURVEY, compat, "torch", *NEEDED]
    facts = json.loads(subprocess.check_output(survey).splitlines()[-1])
    if facts["missing"]:
        return f"not run: first `{python} -m pip install torch {' '.join(PACKAGES)}`"
    tests = list(ANY_VERSION)
    if facts["backend"]:
        tests = [*PYTORCHS_SUITE * facts["suite"], *BACKEND, *ANY_VERSION[1:]]
    if is_quick:
        tests += ["-m", "not long or pytorch_suite"]
    else:
        tests += FX_PASS * facts["compile"] + GPU_PATH * facts["triton"]
        if not facts["triton"]:
            print(f"{target} has no Triton, so the GPU path is left out", flush=True)
    paths = [str(build_plait(python, facts["abi"])), os.getenv("PYTHONPATH")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [python, "-m", "pytest", "-p", "no:cacheprovider", *tests, *pytest_arguments]
    return "failed" if subprocess.run(command, cwd=ROOT, env=env).returncode else "passed"


def main(arguments):
    end = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("targets", nargs="+", metavar="VERSION_OR_PYTHON")
    parser.add_argument(
        "--quick", action="store_true", help="only the backend's quick tests and PyTorch's suite"
    )
    options, outcomes = parser.parse_args(arguments[:end]), {}
    for target in options.targets:
        try:
            outcomes[target] = check(target, options.quick, arguments[end + 1 :])
        except (OSError, subprocess.CalledProcessError) as error:
            outcomes[target] = f"not run: {error}"
    for target, outcome in outcomes.items():
        print(f"{target}: {outcome}")
    return any(outcome != "passed" for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
