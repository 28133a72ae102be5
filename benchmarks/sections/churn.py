"""The section on what a rank holds after making, using and closing many communicators."""

from argparse import Namespace
from itertools import product

from harness.jobs import Job, direct
from harness.report import Figure, Result

WAYS = ["init", "split", "new_group"]  # The last is PyTorch's.
EARLY, COUNT = 100, 1000

# How much each may grow. Bounded caches are still filling, and the allocator's arenas have gaps.
SLACK = {"resident KiB": 2048, "allocated KiB": 128, "descriptors": 0, "threads": 0, "mappings": 4}


def churn(options: Namespace) -> Result:
    rows, samples = [], {}
    growth = dict.fromkeys(SLACK, 0)
    for way, transport in product(WAYS, ["shm", "tcp"]):
        name, launchers = f"{way}, {transport}", direct(2, {"PLAIT_TRANSPORT": transport})
        with Job(name, 2, ["churn", way], launchers) as job:
            samples[name] = [job.ask("churn", count) for count in (EARLY, COUNT - EARLY)]
        for rank, (before, after) in enumerate(zip(*samples[name], strict=True)):
            growth = {key: max(most, after[key] - before[key]) for key, most in growth.items()}
            rows.append([name, rank, *(f"{before[key]:,} to {after[key]:,}" for key in SLACK)])
    return Result(
        f"Held after {EARLY:,} and after {COUNT:,} communicators",
        ["Made by", "Rank", *SLACK],
        rows,
        [Figure(f"Growth of {key}", growth[key], "at most", most) for key, most in SLACK.items()],
        samples,
    )
