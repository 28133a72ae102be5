"""Measure Plait against MPI, Gloo and a bare C loop, and print each figure beside its target.

    python benchmarks/compare.py                       # every section
    python benchmarks/compare.py small gpt2 --rounds 5
    python benchmarks/compare.py all-reduce --sizes 16K,4M --contenders plait,openmpi,bare

Run nothing else meanwhile. The exit status is 1 if a target is missed, and 2 if a contender fails.
benchmarks/README.md describes the method.
"""

import argparse
import json
import platform
import re
import signal
import sys
from importlib import metadata
from pathlib import Path

import decoding
import footprint
import peers
import pytorch
import speed
import training
from interleave import CONTENDERS
from jobs import JobError, two_cores
from report import show_figures, show_table
from rich.console import Console

SECTIONS = {
    "all-reduce": speed.all_reduce,
    "small": speed.small,
    "oversubscribed": speed.oversubscribed,
    "torch": pytorch.collectives,
    "torch-small": pytorch.overhead,
    "gpt2": decoding.gpt2,
    "ddp": training.ddp,
    "fsdp2": training.fsdp2,
    "memory": footprint.memory,
    "large": footprint.large,
    "startup": footprint.startup,
}


def sizes(text: str) -> list[int]:
    found = set()
    for word in text.split(","):
        match = re.fullmatch(r"(\d+) ?(?:([KMG])I?)?B?", word.strip().upper())
        nbytes = int(match[1]) * 1024 ** " KMG".index(match[2] or " ") if match else 0
        if nbytes == 0 or nbytes % 4:
            raise argparse.ArgumentTypeError(f"{word!r} is not a positive multiple of 4 bytes")
        found.add(nbytes)
    return sorted(found)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; all by default")
    add("--rounds", type=int, help="turns for each contender; each section has its own default")
    add("--sizes", type=sizes, help="message sizes in bytes, such as 8,1K,4M")
    add("--contenders", type=lambda text: text.split(","), help=f"of {','.join(CONTENDERS)}")
    add("--model", help="in place of a section's own: a name on the Hub, or a local folder")
    add(
        "--allocator",
        choices=["keeping", "default"],
        default="keeping",
        help="in training: keep freed memory, as the example does, or leave glibc as it is",
    )
    add("--json", action="store_true", help="JSON on standard output, tables on standard error")
    options = parser.parse_args()
    for given, known in ((options.sections, SECTIONS), (options.contenders or [], CONTENDERS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"unknown name {unknown[0]!r}; choose from {', '.join(known)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def machine() -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = [p for p in metadata.distributions() if p.name in ("plait", "numpy", "torch")]
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": two_cores(),
        "python": platform.python_version(),
        **{package.name: package.version for package in packages},
        **peers.versions(),
    }


def main() -> int:
    options = parse()
    # Unwinding ends the jobs, which are in sessions of their own and would miss the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    console = Console(stderr=options.json)
    if not console.is_terminal:
        console.width = 140
    results, failures = {}, {}
    for name in options.sections or SECTIONS:
        try:
            result = results[name] = SECTIONS[name](options)
        except JobError as error:
            failures[name] = str(error)
            print(f"{name}: {error}", file=sys.stderr)
        else:
            show_table(console, result.title, result.columns, result.rows)

    figures = [figure for result in results.values() for figure in result.figures]
    if figures:
        show_figures(console, figures)
    about = machine() if results else {}
    console.print(", ".join(f"{key} {value}" for key, value in about.items()), highlight=False)
    if options.json:
        sections = {name: result.as_json() for name, result in results.items()}
        print(json.dumps({"machine": about, "sections": sections, "failures": failures}))
    return 2 if failures else int(not all(figure.met for figure in figures))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
