"""Builds Plait with no network, and runs stages on this machine's GPU or cores."""

import argparse
import os
import shlex
import sys
from pathlib import Path

from tests.long.hardware import build
from tests.long.hardware.runner import Stage, run_stages

ROOT = Path(__file__).resolve().parents[3]

# Seconds. Those of the build and the default stages, or of the build and one of the last two, add
# up to less than nine minutes.
LIMITS = {"build": 90, "values": 110, "speed": 90, "enqueuing": 50, "processes": 140, "nccl": 45}
DEFAULT = [name for name in LIMITS if name != "build"]
LIMITS |= {"suite": 440, "cores": 440}

GPU_PACKAGES = {"torch": "torch", "triton": "triton"}
GPU_PACKAGES |= {"pytest": "pytest", "pytest_timeout": "pytest-timeout"}


def _limit(text):
    name, _, seconds = text.partition("=")
    if name not in LIMITS or not seconds.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a stage's limit, such as speed=300")
    return name, int(seconds)


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.long.hardware", description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=LIMITS, default=DEFAULT)
    parser.add_argument("--results", type=Path, required=True, help="a folder for the logs")
    parser.add_argument("--limits", nargs="*", type=_limit, default=[], metavar="STAGE=SECONDS")
    parser.add_argument("--options", type=shlex.split, default=[], help="for the one stage")
    parser.add_argument("--rehearse", action="store_true", help="in Triton's interpreter")
    parser.add_argument("--installed", action="store_true", help="test the Plait that is installed")
    return parser


def _arguments(name, results):
    """For Python."""
    program = ["-m", f"tests.long.hardware.{name}"]
    return {
        "speed": [*program, "--csv", results / "speed.csv"],
        "suite": ["-m", "tests.long.hardware.processes", "--all"],
        "cores": [ROOT / "benchmarks" / "scaling.py", "--out", results],
    }.get(name, program)


def main():
    options = (parser := _parser()).parse_args()
    names = [name for name in dict.fromkeys(options.stages) if name != "build"]
    if options.options and len(names) != 1:
        parser.error("options are for one stage: name it")
    has_kernels = bool(set(names) - {"cores"})
    missing = build.missing_packages(GPU_PACKAGES if has_kernels else {})
    if not options.installed:
        missing += build.missing_packages(build.PACKAGES) + build.missing_tools()
    if missing:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. GPU_PYTHON names another Python")

    results, limits = options.results.resolve(), LIMITS | dict(options.limits)
    stages = [
        Stage(name, limits[name], [sys.executable, *_arguments(name, results), *options.options])
        for name in names
    ]
    on_gpu, path = has_kernels and not options.rehearse, [ROOT, os.environ.get("PYTHONPATH")]
    if not options.installed:
        command = [sys.executable, "-m", "tests.long.hardware.build", ROOT, *["--gpu"] * on_gpu]
        stages.insert(0, Stage("build", limits["build"], command, is_prerequisite=True))
        path.insert(0, build.folder_for(ROOT) / "site")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "TEST_ON_GPU": str(int(on_gpu)),
    }
    os.chdir(ROOT)
    title = (
        "A rehearsal in Triton's interpreter: nothing ran on a GPU.\n" if options.rehearse else ""
    )
    sys.exit(run_stages(stages, results, environment, title))


if __name__ == "__main__":
    main()
