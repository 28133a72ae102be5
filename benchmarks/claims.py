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

`make claims` writes this page from runs of the [simulator](../guides/simulator.md). In all of them:

- Every link has a latency of 1 µs, and a bandwidth of 25 GB/s in each direction.
- Each chunk of an array is sent whole, not pipelined in slices.
- A size is that of the call's input or output, whichever is larger.

A cell of times compares two algorithms, and gives the first time over the second in brackets.
The *critical path* is the chain of messages that determines a call's time."""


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
        "Each cell gives `ring`, then `two_way_ring`, on ranks that are linked in a ring. "
        f"The messages on the critical path are counted at {bytes_text(SIZES[0])}."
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
        "Each cell gives the all-gather `ring`, which visits the ranks in order, then `mesh_ring`, "
        "which follows the mesh's links. In rank order, a message from the end of one row to the "
        "start of the next must travel back along the row. No other message uses those links in "
        "that direction, so the detour costs only latency. The gain therefore fades for long "
        "arrays."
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
        "Each cell gives the all-reduce `ring`, then `mesh_hierarchical`. The ring's hop count "
        "grows with the number of ranks, but the hierarchical algorithm's grows only with the "
        "length of the mesh's side. For long arrays both are limited by bandwidth, so the gain is "
        "small on a mesh of any size."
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
