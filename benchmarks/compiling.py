"""Time a ring all-reduce from its MSCCLang script to verified XML, and `plait check` of that.

    python benchmarks/compiling.py
    python benchmarks/compiling.py --ranks 64 128 --rounds 5

The exit status is 1 if a target is missed, and 2 if a command fails.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from command import open_console, run
from report import Figure, Result, conclude

SCRIPT = Path(__file__).parents[1] / "examples" / "algorithms" / "ring_all_reduce.py"
SECONDS = {128: 2, 512: 40}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--ranks", type=int, nargs="+", default=[64, 128, 256, 512])
    add("--rounds", type=int, default=3)
    add("--json", action="store_true", help="JSON on standard output, tables on standard error")
    return parser.parse_args()


def plait(*arguments: object, output: Path) -> tuple[float, float]:
    """The command's seconds, and its peak of resident memory in MiB."""
    command = [sys.executable, "-m", "plait", *map(str, arguments)]
    start = time.perf_counter()
    with output.open("wb") as file, subprocess.Popen(command, stdout=file) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise ChildProcessError(f"{' '.join(command)} has failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def measure(options: argparse.Namespace, folder: Path) -> Result:
    samples: dict[int, list[tuple[float, float]]] = {ranks: [] for ranks in sorted(options.ranks)}
    for _ in range(options.rounds):
        for ranks, found in samples.items():
            found.append(
                plait("compile", SCRIPT, "--npus_count", ranks, output=folder / str(ranks))
            )
    rows, figures = [], []
    for ranks, found in samples.items():
        times, peaks = zip(*found, strict=True)
        with (folder / str(ranks)).open() as xml:
            steps = sum("<step" in line for line in xml)
        checking, _ = plait("check", folder / str(ranks), output=folder / "report")
        each = median(times) / steps * 1e6
        rows.append([ranks, f"{steps:,}", median(times), max(times), each, max(peaks), checking])
        if ranks in SECONDS:
            figures.append(Figure(f"{ranks} ranks", max(times), "under", SECONDS[ranks], " s"))
        if ranks == 512:
            figures.append(Figure("Memory for 512 ranks", max(peaks), "under", 2048, " MiB"))
    columns = ["Ranks", "Steps", "Median s", "Slowest s", "µs a step", "MiB", "check, s"]
    kept = {str(ranks): found for ranks, found in samples.items()}
    return Result("A ring all-reduce, from script to verified XML", columns, rows, figures, kept)


def main() -> int:
    options = parse()
    console = open_console(options)
    try:
        with tempfile.TemporaryDirectory() as folder:
            result = measure(options, Path(folder))
    except ChildProcessError as error:
        print(error, file=sys.stderr)
        return 2
    return conclude(console, result, options.json)


if __name__ == "__main__":
    run(main)
