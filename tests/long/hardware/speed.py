"""The stage that times the kernels, with all ranks at once on one device.

That shows a call's fixed cost and a thread block's throughput, and nothing of the links of GPUs.
"""

import argparse
import csv
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import NamedTuple

import torch

from plait.cli.sizes import parse_size, size_name
from plait.language.collectives import COLLECTIVES, max_blocks
from tests.long.hardware import baseline, contenders
from tests.long.hardware.arrays import Arrays, Draw
from tests.long.hardware.cases import Case, block_budget
from tests.long.hardware.group import Group, Stalled
from tests.long.hardware.precompile import precompile
from tests.long.hardware.streams import MAX_RANKS, describe, open_streams, require_device

SIZES = [1 << power for power in range(10, 29, 2)]
GRAPH_BYTES = 256 << 20  # A graph of long calls has only as many as make up this.
MAX_FAULTS = 6  # In a table. A stall takes as long as the timer.

COLUMNS = ["collective", "ranks", "bytes", "kind", "name", "median_us", "min_us", "max_us", "GB/s"]
COLUMNS += ["predicted_us", "predicted_without_links_us"]
COLUMNS += ["algorithm", "protocol", "channels", "lanes"]

_ROW = "{:>8} {:>8} {:>7} {:>8} {:>5} {:>7} {:>5} {:>9}  {:<30} {}"
_HEADINGS = "Size", "Plait", "GB/s", "Baseline", "Ratio", "Copy", "Empty", "Predicted"


class Timing(NamedTuple):
    contender: contenders.Contender
    microseconds: list[float]  # For a call, in each round.

    @property
    def median(self):
        return statistics.median(self.microseconds)


def case_of(collective, ranks, nbytes, precision=None):
    """`nbytes` is the larger array's."""
    elements = nbytes // 2 // max_blocks(COLLECTIVES[collective](ranks))
    case = Case(collective, ranks, elements, "bfloat16")
    return case.in_precision(precision) if precision else case


def calls_in_graph(nbytes, most):
    return min(max(GRAPH_BYTES // nbytes, 2), most)


class Wrong(Exception):
    """A time would mean nothing."""

    def __init__(self, contender, why):
        super().__init__(f"{contender.kind} {contender.name}: {why}")
        self.contender = contender


def _measure(group, entrants, calls, rounds):
    """Every call has its own arrays, and a replay starts with none of them in the L2 cache."""
    streams, graphs = group.streams, []
    for each in entrants:
        graphs.append(group.capture(each.steps))
        for arrays in calls if each.kind != "floor" else ():
            arrays.reset()
        try:
            group.replay(graphs[-1])
        except Stalled as stall:
            raise Wrong(each, stall) from None
        for arrays in calls if each.kind != "floor" else ():
            if faults := arrays.faults():
                raise Wrong(each, faults[0])
    ballast = torch.ones(streams.cache_bytes, dtype=torch.int32, device=streams.device.torch_device)
    timings = [Timing(each, []) for each in entrants]
    for _, (timing, graph) in product(range(rounds), zip(timings, graphs, strict=True)):
        ballast.max()  # Writing would leave the cache with lines to write back.
        timing.microseconds.append(group.replay(graph) / len(calls) * 1e6)
    return timings


class Report:
    """A table on the screen and all figures in a file, a size at a time."""

    def __init__(self, file):
        self._file, self._writer = file, csv.DictWriter(file, COLUMNS)
        self._writer.writeheader()
        self._ratios, self._regrets = [], []

    def heading(self, collective, ranks, blocks):
        print(f"\n{collective} of bfloat16 on {ranks} ranks of up to {blocks} blocks, in us")
        print(_ROW.format(*_HEADINGS, "Choice", "Faster than the choice"))

    def add(self, case, nbytes, timings):
        for each in timings:
            times = each.median, min(each.microseconds), max(each.microseconds)
            cells = [case.collective, case.ranks, nbytes, *each.contender[:2]]
            cells += [f"{value:.2f}" for value in (*times, nbytes / each.median / 1000)]
            self._writer.writerow(dict(zip(COLUMNS, cells, strict=False)) | each.contender.facts)
        self._file.flush()

        def best(*kinds):
            among = [each for each in timings if each.contender.kind in kinds]
            return min(among, key=lambda each: each.median, default=None)

        choice, rival = best("choice"), best("baseline")
        fastest = best("choice", "runner-up", "channels")
        floors = {each.contender.name: f"{each.median:.1f}" for each in timings}
        self._regrets.append(choice.median / fastest.median)
        self._ratios += [choice.median / rival.median] if rival else []
        cells = [size_name(nbytes), f"{choice.median:.1f}", f"{nbytes / choice.median / 1000:.1f}"]
        cells += [f"{rival.median:.1f}", f"{self._ratios[-1]:.2f}"] if rival else ["-", "-"]
        cells += [floors["copy"], floors["empty"]]
        cells += [f"{choice.contender.facts['predicted_without_links_us']:.1f}"]
        faster = "" if fastest is choice else f"{fastest.median:.1f} {fastest.contender.name}"
        print(_ROW.format(*cells, choice.contender.name, faster).rstrip())

    def summary(self):
        parts = [f"rows: {len(self._regrets)}"]
        if self._ratios:
            parts.append(f"{min(self._ratios):.2f} to {max(self._ratios):.2f} times the baseline")
        if self._regrets:
            parts.append(f"choices at most {max(self._regrets):.2f} times the best candidate")
        return "; ".join(parts)


def _table(streams, library, report, collective, ranks, options):
    """The number of faults. After one, new ranks go on without that contender, or that size."""
    budget = block_budget(streams.multiprocessors, ranks)
    draw = Draw(streams.device.torch_device, ranks)
    report.heading(collective, ranks, budget)
    has_baseline = library and collective == "all_reduce" and ranks in baseline.RANKS
    kernels = baseline.KERNELS if has_baseline else []
    sizes, dropped, faults = list(options.sizes), set(), 0

    def row(group, baselines, nbytes):
        case = case_of(collective, ranks, nbytes, options.precision)
        calls = [Arrays(draw, case) for _ in range(calls_in_graph(nbytes, options.calls))]
        divides = nbytes % (ranks * baseline.VECTOR_BYTES) == 0
        entrants = [
            *contenders.plait_contenders(group, case, calls),
            *contenders.baseline_contenders(baselines if divides else [], case, calls),
            *contenders.floors(group, calls),
        ]
        entrants = [each for each in entrants if each[:2] not in dropped]
        report.add(case, nbytes, _measure(group, entrants, calls, options.rounds))

    while sizes and faults < MAX_FAULTS:
        with Group(streams, ranks) as group:
            baselines = [baseline.Baseline(library, group, kernel, budget) for kernel in kernels]
            try:
                while sizes:
                    row(group, baselines, sizes[0])
                    del sizes[0]
            except (Wrong, Stalled) as error:
                print(f"WRONG at {size_name(sizes[0])}: {error}")
                faults += 1
                if isinstance(error, Wrong) and error.contender.kind not in ("choice", "floor"):
                    dropped.add(error.contender[:2])
                else:
                    del sizes[0]
    return faults


def _options(is_gpu):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", required=True, help="a file for all figures")
    counts, names = range(2, MAX_RANKS + 1), ["all_reduce", "all_gather", "reduce_scatter"]
    parser.add_argument("--ranks", type=int, nargs="+", choices=counts, default=[8, 4, 2])
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=names)
    parser.add_argument("--sizes", type=parse_size, nargs="+", default=SIZES, help="larger array")
    parser.add_argument("--calls", type=int, default=32, help="in a graph")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precision", choices=["fp8", "int8"], help="checked on the CPU, slowly")
    parser.add_argument("--no-baseline", action="store_true")
    if not is_gpu:
        parser.set_defaults(ranks=[2], collectives=names[:1], sizes=[1024], calls=1, rounds=1)
    return parser.parse_args()


def _compile(streams, options):
    """Plait's kernels, and beside them the baseline's library, if there can be one."""
    cases = [
        case_of(*each, options.precision)
        for each in product(options.collectives, options.ranks, options.sizes)
    ]
    candidates = [
        (case, candidate)
        for case in cases
        for _, candidate in contenders.candidates_to_time(case, streams.multiprocessors)
    ]
    if options.no_baseline or options.precision:
        return precompile(streams, candidates)
    if streams.is_gpu and not baseline.find_nvcc():
        print("There is no baseline, since nvcc is neither on PATH nor in CUDA_HOME.")
        return precompile(streams, candidates)
    with ThreadPoolExecutor(1) as pool:
        path = pool.submit(baseline.compile_library, streams.target if streams.is_gpu else None)
        precompile(streams, candidates)
    return baseline.open_library(path.result())


def main():
    require_device()
    streams = open_streams()
    options, failures = _options(streams.is_gpu), 0
    print(describe(streams))
    print("NCCL is left to the stage nccl, since it needs a GPU for each rank.")
    try:
        library = _compile(streams, options)
    except baseline.Unavailable as error:
        library, failures = print(f"WRONG: there is no baseline, since {error}"), 1
    with open(options.csv, "w", newline="") as file:
        report = Report(file)
        for collective, ranks in product(options.collectives, options.ranks):
            failures += _table(streams, library, report, collective, ranks, options)
    print(f"\n{report.summary()}" + (f"; {failures} faults" if failures else ""))
    sys.exit(int(failures > 0))


if __name__ == "__main__":
    main()
