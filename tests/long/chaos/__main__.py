"""Strike real jobs with random faults: `python -m tests.long.chaos --rounds 1000`.

Round i has the seed S + i. A seed fixes the job, its calls and its faults, but not how the kernel
schedules them, so a rare finding may take --repeat to see again. The exit status is 1 for any.
"""

import argparse
import os
import sys
import time
from functools import partial

from tests.long.chaos import rounds, script
from tests.long.chaos.summary import Summary


def parse():
    parser = argparse.ArgumentParser(
        "python -m tests.long.chaos",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, cores = parser.add_argument, len(os.sched_getaffinity(0))
    add("--rounds", type=int, default=100)
    add("--seed", type=int, default=0, metavar="S")
    add("--jobs", type=int, default=3 * cores, help="rounds at once; they mostly wait")
    add("--repeat", type=int, default=1, help="play each round this many times")
    add("--pace", type=float, help="multiplies all times; by default it follows the load")
    add("--verbose", action="store_true", help="show the log of sound rounds too")
    options = parser.parse_args()
    if min(options.rounds, options.jobs, options.repeat) < 1 or (options.pace or 1) < 1:
        parser.error("--rounds, --jobs, --repeat and --pace must be at least 1")
    return options


def main():
    options, summary, began = parse(), Summary(), time.monotonic()
    seeds = [*range(options.seed, options.seed + options.rounds)] * options.repeat
    play = partial(rounds.play_if_possible, pace=options.pace)
    is_cut_short = False
    with rounds.workers(min(options.jobs, len(seeds))) as pool:
        try:
            for done, outcome in enumerate(pool.imap_unordered(play, map(script.write, seeds)), 1):
                if isinstance(outcome, str):
                    summary.skip(outcome)
                else:
                    summary.add(outcome)
                    if outcome.findings or options.verbose:
                        print(outcome, flush=True)
                if done % 20 == 0 or done == len(seeds):
                    counts = f"{done} of {len(seeds)} rounds, {len(summary.failed)} failed"
                    print(f"{time.monotonic() - began:5.0f} s  {counts}", flush=True)
        except KeyboardInterrupt:
            is_cut_short = True
    print(summary)
    if summary.failed:
        print("Failed seeds:", *sorted(summary.failed))
    if summary.is_too_lenient():
        print(f"The machine stood still in {summary.excused} of {summary.played} rounds: too many.")
    return 130 if is_cut_short else int(bool(summary.failed) or summary.is_too_lenient())


if __name__ == "__main__":
    sys.exit(main())
