"""The sections on Plait alone: its memory, very large calls, its rest and its start-up."""

import time
from argparse import Namespace
from itertools import pairwise
from statistics import median

from harness.jobs import Job, JobError
from harness.report import Figure, Result

from plait.cli.sizes import size_name

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def memory(options: Namespace) -> Result:
    ranks = 8
    sizes = options.sizes or [32, KIB, 16 * KIB, 256 * KIB, 4 * MIB, 32 * MIB, 256 * MIB]
    with Job("plait", ranks, ["memory", str(max(*sizes, 4 * ranks))]) as job:
        peaks = {"init": job.ask("extra")}
        for nbytes in sizes:
            peaks[f"every collective at {size_name(nbytes)}"] = job.ask("exercise", nbytes)
    most = max(map(max, peaks.values())) / MIB
    return Result(
        f"Peak resident memory beyond the arrays, shared pages included, {ranks} ranks",
        ["MiB, after", "Least rank", "Greatest rank"],
        [[name, min(peak) / MIB, max(peak) / MIB] for name, peak in peaks.items()],
        [Figure(f"Extra memory a rank, up to {size_name(max(sizes))}", most, "at most", 16, "MiB")],
        {"bytes": peaks},
    )


def large(options: Namespace) -> Result:
    with Job("plait", 2, ["large"]) as job:
        answers = job.ask("all_reduce", 3 * GIB)
    wrong = sum(answer["wrong"] for answer in answers)
    return Result(
        "One float32 all-reduce of 3 GiB, 2 ranks",
        ["Rank", "Seconds", "Wrong elements"],
        [[rank, answer["seconds"], answer["wrong"]] for rank, answer in enumerate(answers)],
        [Figure("Wrong elements in an all-reduce of 3 GiB", wrong, "at most", 0)],
    )


def growth(options: Namespace) -> Result:
    sizes = options.sizes or [64 * MIB, 128 * MIB, 256 * MIB, 512 * MIB, GIB]
    if any(nbytes % (4 * MIB) for nbytes in sizes):
        raise JobError("this section's sizes are multiples of 4 MiB")
    with Job("plait", 2, ["large"]) as job:
        rounds = [[job.ask("all_reduce", n) for n in sizes] for _ in range(options.rounds or 5)]
    if any(rank["wrong"] for turn in rounds for ranks in turn for rank in ranks):
        raise JobError("Plait gave a wrong sum")
    seconds = [[max(rank["seconds"] for rank in ranks) for ranks in turn] for turn in rounds]
    times = list(map(median, zip(*seconds, strict=True)))
    rates = [nbytes / time / 1e9 for nbytes, time in zip(sizes, times, strict=True)]
    return Result(
        "Float32 all-reduce of freshly written arrays, 2 ranks",
        ["", *map(size_name, sizes)],
        [["ms", *(time * 1e3 for time in times)], ["GB/s", *rates]],
        [
            Figure(
                "The slowest size's time for a byte over the fastest's",
                max(rates) / min(rates),
                "at most",
                1.15,
                "x",
            )
        ],
    )


def idle(options: Namespace) -> Result:
    with Job("plait", 2, ["large"]) as job:
        shares = [100 * share for share in job.ask("rest", 5)]
    return Result(
        "A communicator that makes no call for 5 s",
        ["Rank", "Millionths of a core"],
        [[rank, share * 1e4] for rank, share in enumerate(shares)],
        [Figure("An idle communicator's share of a core", max(shares), "under", 0.1, "%")],
    )


def startup(options: Namespace) -> Result:
    stages = ["import numpy, plait", "init", "first all-reduce", "all three", "with Python's start"]
    samples: dict[str, list[float]] = {stage: [] for stage in stages}
    for _ in range(options.rounds or 11):
        launched = time.monotonic()
        with Job("plait", 2, ["startup"]) as job:
            starts, *ends = zip(*job.ask("moments"), strict=True)
        # From the first rank's start; a stage is over when the last rank has left it.
        moments = [min(starts), *map(max, ends)]
        spans = [*pairwise(moments), (moments[0], moments[-1]), (launched, moments[-1])]
        for stage, (start, end) in zip(stages, spans, strict=True):
            samples[stage].append((end - start) * 1e3)
    seconds = median(samples["all three"]) / 1e3
    return Result(
        "Start-up in fresh processes, 2 ranks",
        ["ms", "Median", "First round", "Slowest"],
        [[stage, median(times), times[0], max(times)] for stage, times in samples.items()],
        [Figure("Import, init and a first all-reduce", seconds, "under", 0.5, "s")],
        {"ms": samples},
    )
