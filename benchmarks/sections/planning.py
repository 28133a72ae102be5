"""The section on what the first call of a kind spends in the planner."""

from argparse import Namespace
from itertools import product

from harness.jobs import Job
from harness.report import Figure, Result

from plait.language.collectives import COLLECTIVES

# The ranks of each host.
LAYOUTS = {
    "4 x 4": [4] * 4,
    "1 x 32": [32],
    "4 x 8": [8] * 4,
    "16 x 2": [2] * 16,
    "32 x 1": [1] * 32,
    "2,048 x 8": [8] * 2048,
    "16,384 x 1": [1] * 16384,
    "256 x 64": [64] * 256,
    "2,294 hosts of 5 to 8": [8, 7, 8, 5, 8, 8, 6] * 327 + [8, 7, 8, 5, 6],
}
MILLISECONDS = {32: 50, 16384: 500}

# Each as the fields of a `CallSpec`, and whether it is reproducible.
SUMS = ["all_reduce", "reduce", "reduce_scatter"]
CALLS = [
    *(([collective, "float32"], False) for collective in COLLECTIVES),
    (["all_to_all", "float32", "sum", True], False),
    *(([*call], False) for call in product(SUMS, ["bfloat16", "float16"])),
    *(([*call], True) for call in product(SUMS, ["float32", "bfloat16"])),
]


def name_of(call: list, reproducible: bool) -> str:
    notes = [
        call[1],
        *["with counts"][: len(call) - 2],
        *(["reproducible"] if reproducible else []),
    ]
    return f"{call[0]} ({', '.join(notes)})"


def planning(options: Namespace) -> Result:
    rows, figures, samples = [], [], {}
    with Job("planning", 1, ["planning"]) as job:
        for layout, sizes in LAYOUTS.items():
            ranks, found = sum(sizes), {}
            # The root, which is in every level, and the last rank, which may be on no rail.
            for call, rank in product(CALLS, (0, ranks - 1)):
                [cost] = job.ask("cost", sizes, rank, *call)
                found[f"{name_of(*call)}, rank {rank}"] = cost
            slowest = max(found, key=lambda name: found[name]["first"])
            first, memory, again = (
                max(cost[key] for cost in found.values()) for key in ("first", "MiB", "again")
            )
            rows.append([layout, slowest, first * 1e3, memory, again * 1e6])
            if limit := MILLISECONDS.get(ranks):
                figures.append(Figure(f"{layout}: time", first * 1e3, "under", limit, "ms"))
            figures.append(Figure(f"{layout}: memory", memory, "under", 64, "MiB"))
            figures.append(Figure(f"{layout}: another group", again * 1e6, "under", 1000, "µs"))
            samples[layout] = found
    columns = ["Hosts x ranks", "Slowest call", "CPU ms", "Most MiB", "Another group, µs"]
    return Result(
        "One rank's planning for the first call of a kind", columns, rows, figures, samples
    )
