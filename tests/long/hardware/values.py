"""The stage that checks the kernels' results, bit for bit, with all ranks at once on one device."""

import argparse
import random
import sys
import time
from contextlib import ExitStack

from plait.cli.sizes import parse_size
from plait.compiler import verify
from tests.long.hardware import planted
from tests.long.hardware.arrays import Arrays, Draw
from tests.long.hardware.cases import candidate_of, describe_candidate
from tests.long.hardware.coverage import Coverage
from tests.long.hardware.dynamic_counts import RoundTrip
from tests.long.hardware.group import Group, Stalled
from tests.long.hardware.precompile import precompile
from tests.long.hardware.streams import MAX_RANKS, describe, open_streams, require_device

BATCH = 50  # Calls that run with no pause between them.
MAX_STALLS = 4  # Each takes as long as the timer.
MAX_SHOWN = 40  # Wrong calls.


class Checker:
    """Makes calls and counts the wrong ones. After a stall it goes on with new ranks."""

    def __init__(self, streams, seed):
        self._streams, self._rng = streams, random.Random(seed)
        self.draw = Draw(streams.device.torch_device, seed)
        self.calls = self.wrong = self._stalls = 0
        self._group, self._groups = None, ExitStack()

    def close(self):
        self._group = None
        self._groups.close()

    def check(self, cases, *, delays=False, in_graph=False):
        """The calls run one behind the other, and are checked when all have ended."""
        if not self._group or self._group.ranks != cases[0].ranks:
            self.close()
            self._group = self._groups.enter_context(Group(self._streams, cases[0].ranks))
        group, calls = self._group, [self._make(case) for case in cases]
        steps = [step for _, _, own in calls for step in own]
        if delays:
            steps = [self._delayed(step, is_first=not k) for k, step in enumerate(steps)]
        self.calls += len(calls)
        try:
            if any(case.dynamic for case in cases):
                for step in steps:
                    group.replay(group.capture([step]))
            elif in_graph:
                group.replay(group.capture(steps))
            else:
                group.run(steps)
        except Stalled as stall:
            # Later calls were stopped too, so the first wrong one is the one that stalled.
            self._report(next((name for name, x, _ in calls if x.faults()), calls[0][0]), [stall])
            self._stalls += 1
            if self._stalls == MAX_STALLS:
                sys.exit(f"gave up after {self._stalls} stalls in {self.calls:,} calls")
            return self.close()
        except BaseException:  # An error of CUDA's, which names no kernel.
            print("\nFAILED in one of these calls:", *(name for name, _, _ in calls), sep="\n    ")
            raise
        for name, arrays, _ in calls:
            if faults := arrays.faults():
                self._report(name, faults)

    def _make(self, case):
        candidate = candidate_of(case, self._streams.multiprocessors)
        name, verdict = (
            f"{case} ({describe_candidate(candidate, case.longest)})",
            verify(candidate.schedule),
        )
        if case.dynamic:
            trip = RoundTrip(self.draw, case)
            return name, trip, trip.steps(self._group, candidate)
        case = case._replace(in_place=case.in_place and verdict.in_place)
        arrays = Arrays(self.draw, case, verdict.in_rank_order and verdict.rounds_once)
        return name, arrays, [self._group.step(case, candidate, arrays)]

    def _delayed(self, step, is_first):
        """A long first delay lets the host get ahead, so that the GPU alone sets the pace."""
        rng, ranks = self._rng, range(self._group.ranks)
        seconds = [rng.choice([0, 0, 10 ** rng.uniform(-6, -3.5)]) for _ in ranks]
        if is_first:
            seconds[rng.choice(ranks)] = 0.01

        def delayed(rank):
            if seconds[rank]:
                self._streams.delay(seconds[rank])
            step(rank)

        return delayed

    def _report(self, name, faults):
        self.wrong += 1
        if self.wrong <= MAX_SHOWN:
            print(f"\nWRONG: {name}", *faults[:3], sep="\n    ")

    def section(self, title, batches):
        """`batches` are arguments for `check`."""
        start, calls, wrong = time.monotonic(), self.calls, self.wrong
        print(f"{title}: ", end="", flush=True)  # It shows where a hang was.
        for cases, options in batches:
            self.check(cases, **options)
        counts = f"{self.calls - calls:,} calls, {self.wrong - wrong} wrong"
        print(f"{counts} ({time.monotonic() - start:.1f} s)")


def _options(is_gpu):
    parser = argparse.ArgumentParser(description=__doc__)
    choices = range(2, MAX_RANKS + 1)
    parser.add_argument("--ranks", type=int, nargs="+", choices=choices, default=choices)
    parser.add_argument("--largest", type=parse_size, default="64M", help="array")
    parser.add_argument("--sample", type=int, help="only so many cases of each kind")
    parser.add_argument("--calls", type=int, default=10_000, help="with random delays")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 31))
    if not is_gpu:
        parser.set_defaults(ranks=[2, 3], largest="6K", sample=1, calls=8, seed=0)
    return parser.parse_args()


def _random_batches(coverage, calls):
    """Every other one is a graph, and so there are at least two."""
    cases, size = [coverage.random_call() for _ in range(calls)], min(BATCH, max(calls // 2, 1))
    return [
        (cases[first : first + size], {"delays": True, "in_graph": first // size % 2 == 1})
        for first in range(0, calls, size)
    ]


def _sections(options, multiprocessors):
    rng, fixed, stress = random.Random(options.seed), {}, {}
    for number, ranks in enumerate(options.ranks):
        coverage = Coverage(rng, ranks, options.largest, multiprocessors)
        for kind, cases in coverage.kinds().items():
            if options.sample is not None:
                cases = rng.sample(cases, min(options.sample, len(cases)))
            fixed[f"{ranks} ranks, {kind}"] = [([case], {}) for case in cases]
        calls = len(range(number, options.calls, len(options.ranks)))
        stress[f"{ranks} ranks, random delays"] = _random_batches(coverage, calls)
    return fixed | stress


def _unnoticed_faults(streams, draw):
    unnoticed = 0
    for plant, words in planted.FAULTS.items():
        try:
            found = next((fault for fault in plant(streams, draw) if words in fault), None)
        except Stalled as stall:
            found = print(f"a call that should have ended was {stall}")
        print(f"planted {plant.__name__}: {found or 'NOT NOTICED'}")
        unnoticed += not found
    return unnoticed


def main():
    require_device()
    streams = open_streams()
    options = _options(streams.is_gpu)
    print(f"{describe(streams)}; --seed {options.seed}")
    sections = _sections(options, streams.multiprocessors)
    cases = [case for batches in sections.values() for batch, _ in batches for case in batch]
    precompile(streams, [(case, candidate_of(case, streams.multiprocessors)) for case in cases])
    checker = Checker(streams, options.seed)
    unnoticed = _unnoticed_faults(streams, checker.draw)
    for title, batches in sections.items():
        checker.section(title, batches)
    checker.close()
    noticed = f"{len(planted.FAULTS) - unnoticed} of {len(planted.FAULTS)} planted faults noticed"
    print(f"{checker.calls:,} calls, {checker.wrong} wrong; {noticed}")
    sys.exit(int(bool(checker.wrong or unnoticed)))


if __name__ == "__main__":
    main()
