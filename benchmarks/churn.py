"""Make, use and close 1,000 communicators, and show what each rank holds after 100 and after all.

    python benchmarks/churn.py
    python benchmarks/churn.py --ways split --transports fabric --count 5000

The exit status is 1 if anything grows, and 2 if a job fails.
"""

import argparse
import sys
from itertools import product

from command import open_console, run
from jobs import Job, JobError, direct
from report import Figure, Result, conclude

WAYS = ["init", "split", "new_group"]

# How much each may grow. Bounded caches are still filling, and the allocator's arenas have gaps.
SLACK = {"resident KiB": 2048, "allocated KiB": 128, "descriptors": 0, "threads": 0, "mappings": 4}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--ways", nargs="+", choices=WAYS, default=WAYS, help="new_group is PyTorch's")
    add("--transports", nargs="+", choices=["shm", "tcp", "fabric"], default=["shm", "tcp"])
    add("--ranks", type=int, default=2)
    add("--count", type=int, default=1000, help="the first look comes after a tenth of these")
    add("--json", action="store_true", help="JSON on standard output, tables on standard error")
    return parser.parse_args()


def measure(options: argparse.Namespace) -> Result:
    early, rows, samples = options.count // 10, [], {}
    growth = dict.fromkeys(SLACK, 0)
    for way, transport in product(options.ways, options.transports):
        name, launchers = (
            f"{way}, {transport}",
            direct(options.ranks, {"PLAIT_TRANSPORT": transport}),
        )
        with Job(name, options.ranks, ["churn", way], launchers) as job:
            samples[name] = [job.ask("churn", count) for count in (early, options.count - early)]
        for rank, (before, after) in enumerate(zip(*samples[name], strict=True)):
            growth = {key: max(most, after[key] - before[key]) for key, most in growth.items()}
            rows.append([name, rank, *(f"{before[key]:,} to {after[key]:,}" for key in SLACK)])
    return Result(
        f"Held after {early:,} and after {options.count:,} communicators",
        ["Made by", "Rank", *SLACK],
        rows,
        [Figure(f"Growth of {key}", growth[key], "at most", most) for key, most in SLACK.items()],
        samples,
    )


def main() -> int:
    options = parse()
    console = open_console(options)
    try:
        result = measure(options)
    except JobError as error:
        print(error, file=sys.stderr)
        return 2
    return conclude(console, result, options.json)


if __name__ == "__main__":
    run(main)
