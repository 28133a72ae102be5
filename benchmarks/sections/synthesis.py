"""The section on the fast and the exact search for all-gathers, and on the lower bound."""

import math
import time
from argparse import Namespace

from harness.report import Figure, Result

import plait
from plait._util.garbage import no_collection
from plait.compiler.passes.pipeline import lower
from plait.synthesis.front import Search

NBYTES = 1 << 30
GRIDS = "2x2 3x3 4x4 5x5 3x7 8x8 16x8 16x16 4x4x4 8x4x4"
SHAPES = [
    *(f"{kind}:{sides}" for kind in ("mesh", "torus") for sides in GRIDS.split()),
    *("ring:128", "hypercube:7", "switch:128", "full:128", "dgx1,hosts=16", "mesh:32x32"),
]

# SCCL's published results for all-gather on a DGX-1, as (steps, rounds, chunks).
POINTS = [(2, 2, 1), (2, 3, 2), (3, 4, 3), (3, 5, 4), (3, 6, 5), (3, 7, 6)]
IMPOSSIBLE = (2, 4, 3)
FRONTIER = [(2, 3, 2), (3, 7, 6)]


def fast() -> Result:
    """The time is that of the search and its program. The ratio is the verified schedule's."""
    rows = []
    for shape in SHAPES:
        topology, start = plait.load_topology(shape), time.perf_counter()
        with no_collection():
            program = Search("all_gather", topology, 0, math.inf, None).program(
                NBYTES, None, None, None
            )
            seconds = time.perf_counter() - start
            ratio = plait.simulate(lower(program), topology, NBYTES).over_bound
        rows.append([shape, topology.ranks, program.collective.parts, seconds, 100 * (ratio - 1)])
    grids = [row for row in rows if row[0].startswith(("mesh", "torus"))]
    figures = [
        Figure("Slowest for 128 ranks", max(r[3] for r in rows if r[1] == 128), "under", 1, "s"),
        Figure("A 32x32 mesh", rows[-1][3], "under", 60, "s"),
        Figure("Meshes and tori over the bound", max(r[4] for r in grids), "at most", 10, "%"),
    ]
    columns = ["Topology", "Ranks", "Chunks", "Seconds", "% over the bound"]
    return Result("The fast search, for 1 GiB", columns, rows, figures)


def exact() -> Result:
    rows, dgx1 = [], plait.topology.dgx1()
    for point in (*POINTS, IMPOSSIBLE):
        start, exists = time.perf_counter(), True
        try:
            plait.synthesize(
                "all_gather", dgx1, **dict(zip(("steps", "rounds", "chunks"), point, strict=True))
            )
        except plait.Infeasible:
            exists = False
        rows.append(
            [str(point), exists, exists == (point != IMPOSSIBLE), time.perf_counter() - start]
        )
    start = time.perf_counter()
    found = [tuple(each.point) for each in plait.frontier("all_gather", dgx1).solutions]
    rows.append(["frontier", found, found == FRONTIER, time.perf_counter() - start])
    figures = [
        Figure("Results unlike SCCL's", sum(not row[2] for row in rows), "at most", 0),
        Figure(str(POINTS[-1]), rows[len(POINTS) - 1][3], "under", 56, "s"),
    ]
    return Result(
        "The exact search, on a DGX-1", ["Request", "Found", "As SCCL", "Seconds"], rows, figures
    )


def synthesis(options: Namespace) -> list[Result]:
    return [exact(), fast()]
