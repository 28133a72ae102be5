"""Runs the native fuzz target, which `make fuzz` builds, on each parser in turn."""

import argparse
import os
import subprocess
from pathlib import Path

from plait.topology import Topology
from tests.long.sanitizers import BUILD, ROOT, plans

FOLDER = ROOT / "build" / "fuzz"  # The corpus grows from run to run.

# Each one's share of the time. Those that need sockets are slower, and have more to explore.
PARSERS = {"frames": 0.1, "control": 0.2, "hello": 0.1, "stream": 0.5, "packets": 0.1}

# No input is longer than a kilobyte, so an allocation of this size is one that a peer has dictated.
_LIMITS = ["-max_len=1024", "-len_control=0", "-malloc_limit_mb=32", "-timeout=30"]


def write_script(folder: Path) -> None:
    topology = Topology((0, 1))
    chosen = plans.candidates(topology, channels=[1])
    (folder / "script").write_text(plans.text(topology, chosen, slice_bytes=4096))


def fuzz(folder: Path, parser: str, *arguments: str | Path, **options):
    """The folder has the script, and gets any finding. The arguments are libFuzzer's."""
    settings = {
        "FUZZ_PARSER": parser,
        "FUZZ_SCRIPT": str(folder / "script"),
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    command = [BUILD / "wire", *_LIMITS, f"-artifact_prefix={folder}/{parser}-", *arguments]
    return subprocess.run(command, env=os.environ | settings, **options)


def main() -> int:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--seconds", type=int, default=600, help="for all parsers together")
    arguments.add_argument("finding", type=Path, nargs="?", help="run this input alone")
    options = arguments.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    write_script(FOLDER)
    if options.finding:
        return fuzz(FOLDER, options.finding.name.partition("-")[0], options.finding).returncode
    failed = []
    for parser, share in PARSERS.items():
        seconds = max(round(share * options.seconds), 1)
        print(f"Fuzzing {parser} for {seconds} s", flush=True)
        (FOLDER / parser).mkdir(exist_ok=True)
        if fuzz(FOLDER, parser, f"-max_total_time={seconds}", FOLDER / parser).returncode:
            failed.append(parser)
    print(f"Findings in {', '.join(failed)}: see {FOLDER}" if failed else "No findings")
    return bool(failed)


if __name__ == "__main__":
    raise SystemExit(main())
