"""Simulate three claims about meshes and rings, and write docs/reference/claims.md.

    python benchmarks/claims.py

Simulated times do not depend on the machine. The exit status is 1 if a claim does not hold.
"""

import argparse
import sys
from itertools import pairwise
from pathlib import Path
from textwrap import fill
from typing import NamedTuple

import plait
from plait._util.units import bytes_text, seconds_text
from plait.topology import mesh, ring

PAGE = Path(__file__).parents[1] / "docs/reference/claims.md"
SIZES = 16 << 10, 1 << 20, 64 << 20
SIDES = (2, 4, 6, 8, 12, 16)

HEAD = """\
# Three claims, simulated

`make claims` writes this page with the [simulator](../guides/simulator.md). Every link has
1 µs and 25 GB/s each way, chunks travel whole, and sizes are those of the larger array."""


class Claim(NamedTuple):
    title: str
    holds: bool
    finding: str
    rows: list[list[object]]  # The first has the headings.

    def __str__(self) -> str:
        rows = [self.rows[0], ["---:"] * len(self.rows[0]), *self.rows[1:]]
        table = "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
        verdict = "**It holds.**" if self.holds else "**It does not hold.**"
        return f"## {self.title}\n\n{fill(f'{verdict} {self.finding}', 100)}\n\n{table}"


def simulated(collective: str, name: str, topology, sizes=SIZES) -> list[plait.Simulation]:
    algorithm = plait.algorithms.get(collective, name)
    return [plait.simulate(algorithm, topology, nbytes) for nbytes in sizes]


def beside(ones: list[plait.Simulation], others: list[plait.Simulation]) -> list[str]:
    return [
        f"{seconds_text(a.seconds)}, {seconds_text(b.seconds)} ({a.seconds / b.seconds:.2f})"
        for a, b in zip(ones, others, strict=True)
    ]


def two_ways(most: int) -> Claim:
    rows, holds = [["Collective", "Ranks", "Messages on the path", *map(bytes_text, SIZES)]], True
    for collective in ("all_gather", "all_reduce"):
        for ranks in (n for n in (4, 8, 16, 64) if n <= most * most):
            one, two = (simulated(collective, n, ring(ranks)) for n in ("ring", "two_way_ring"))
            paths = [len(each[0].critical_path.messages) for each in (one, two)]
            holds &= paths[1] < paths[0] and all(
                b.seconds < a.seconds for a, b in zip(one, two, strict=True)
            )
            rows.append([collective, ranks, f"{paths[0]}, {paths[1]}", *beside(one, two)])
    finding = (
        "Each cell has `ring`, then `two_way_ring`, on a ring, and the ratio of their times. "
        f"The path is that at {bytes_text(SIZES[0])}."
    )
    return Claim("A two-way ring shortens the critical path", holds, finding, rows)


def along_the_mesh(most: int) -> Claim:
    rows, holds = [["Mesh", "Links on the path", *map(bytes_text, SIZES)]], True
    for side in (side for side in SIDES if side <= most):
        by_rank, laid = (
            simulated("all_gather", n, mesh(side, side)) for n in ("ring", "mesh_ring")
        )
        holds &= all(b.seconds < a.seconds for a, b in zip(by_rank, laid, strict=True))
        hops = f"{by_rank[0].critical_path.hops}, {laid[0].critical_path.hops}"
        rows.append([f"{side}x{side}", hops, *beside(by_rank, laid)])
    finding = (
        "Each cell has the all-gather `ring`, then `mesh_ring`. In rank order, the step from the "
        "end of a row to the start of the next is routed back along the row. Those links carry "
        "nothing else that way, so the detours cost only latency. The gain fades for long arrays."
    )
    return Claim("A ring laid along the mesh beats one in rank order", holds, finding, rows)


def hierarchy(most: int) -> Claim:
    rows, ratios = [["Mesh", *map(bytes_text, SIZES)]], []
    for side in (side for side in SIDES if side <= most):
        names = "ring", "mesh_hierarchical"
        flat, levels = (simulated("all_reduce", name, mesh(side, side)) for name in names)
        ratios.append([a.seconds / b.seconds for a, b in zip(flat, levels, strict=True)])
        rows.append([f"{side}x{side}", *beside(flat, levels)])
    short = [row[0] for row in ratios]
    holds = all(a < b for a, b in pairwise(short)) and min(map(min, ratios)) > 1
    finding = (
        "Each cell has the all-reduce `ring`, then `mesh_hierarchical`. A ring's hops grow with "
        "the number of ranks, and the hierarchy's with the side. For long arrays both are bound "
        "by bandwidth, and the gain is small at any size of mesh."
    )
    return Claim("Hierarchical all-reduce scales better than a ring", holds, finding, rows)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--side", type=int, default=SIDES[-1], help="of the largest mesh")
    parser.add_argument("--output", type=Path, default=PAGE)
    options = parser.parse_args()
    claims = [claim(options.side) for claim in (two_ways, along_the_mesh, hierarchy)]
    options.output.write_text("\n\n".join([HEAD, *map(str, claims)]) + "\n", "utf-8")
    return int(not all(claim.holds for claim in claims))


if __name__ == "__main__":
    sys.exit(main())
