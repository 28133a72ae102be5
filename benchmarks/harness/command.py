"""The parts of a benchmark's command: its options, its output and how it ends."""

import argparse
import platform
import re
import signal
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from rich.console import Console

from harness import peers
from harness.jobs import Job, two_cores
from plait.language.collectives import COLLECTIVES
from plait.topology.discovery import processor


def sizes(text: str) -> list[int]:
    found = set()
    for word in text.split(","):
        match = re.fullmatch(r"(\d+) ?(?:([KMG])I?)?B?", word.strip().upper())
        nbytes = int(match[1]) * 1024 ** " KMG".index(match[2] or " ") if match else 0
        if nbytes == 0 or nbytes % 4:
            raise argparse.ArgumentTypeError(f"{word!r} is not a positive multiple of 4 bytes")
        found.add(nbytes)
    return sorted(found)


def rounds(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def collectives(text: str) -> list[str]:
    names = list(dict.fromkeys(text.split(",")))
    if unknown := [name for name in names if name not in (*COLLECTIVES, "send")]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(COLLECTIVES)}")
    return names


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def add_common_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rounds", type=rounds, help="turns for each contender")
    add("--sizes", type=sizes, help="message sizes in bytes, such as 8,1K,4M")
    add("--collectives", type=collectives, help="where there are several, such as reduce,gather")
    add("--json", action="store_true", help="JSON on standard output, tables on standard error")


def open_console(options: argparse.Namespace) -> Console:
    console = Console(stderr=options.json)
    if not console.is_terminal:
        console.width = 140
    return console


def hardware() -> str:
    """A virtual machine's processor does not name its generation, but its family does."""
    facts = Path("/proc/cpuinfo").read_text()
    family = re.search(r"cpu family\s*: (\d+)", facts)
    vectors = "AVX-512" if "avx512f" in facts else "AVX2" if "avx2" in facts else None
    return ", ".join(filter(None, [processor(), family and f"family {family[1]}", vectors]))


def machine() -> dict[str, object]:
    packages = [p for p in metadata.distributions() if p.name in ("plait", "numpy", "torch")]
    return {
        "processor": hardware(),
        "cores": two_cores(),
        "pinned": Job.pins,
        "python": platform.python_version(),
        **{package.name: package.version for package in packages},
        **peers.versions(),
    }


def run(main: Callable[[], int]) -> None:
    # Unwinding ends the jobs, which are in process groups of their own and would miss the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
