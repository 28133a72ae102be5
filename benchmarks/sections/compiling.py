"""The section that times a ring all-reduce from its MSCCLang script to verified XML."""

import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from statistics import median

from harness.jobs import JobError
from harness.report import Figure, Result

SCRIPT = Path(__file__).parents[2] / "examples" / "algorithms" / "ring_all_reduce.py"
RANKS = [64, 128, 256, 512]
SECONDS = {128: 2, 512: 40}


def plait(*arguments: object, output: Path) -> tuple[float, float]:
    """The command's seconds, and its peak of resident memory in MiB."""
    command = [sys.executable, "-m", "plait", *map(str, arguments)]
    start = time.perf_counter()
    with output.open("wb") as file, subprocess.Popen(command, stdout=file) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise JobError(f"{' '.join(command)} has failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def compiling(options: Namespace) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        return measure(options.rounds or 3, Path(folder))


def measure(rounds: int, folder: Path) -> Result:
    samples: dict[int, list[tuple[float, float]]] = {ranks: [] for ranks in RANKS}
    for _ in range(rounds):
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
            figures.append(Figure(f"{ranks} ranks", max(times), "under", SECONDS[ranks], "s"))
        if ranks == 512:
            figures.append(Figure("Memory for 512 ranks", max(peaks), "under", 2048, "MiB"))
    columns = ["Ranks", "Steps", "Median s", "Slowest s", "µs a step", "MiB", "check, s"]
    kept = {str(ranks): found for ranks, found in samples.items()}
    return Result("A ring all-reduce, from script to verified XML", columns, rows, figures, kept)
