"""Measure again, and rewrite the marked tables of docs/performance.md and the README's plot.

    python benchmarks/page.py               # every marked table
    python benchmarks/page.py gpt2 idle

A table stands between `<!-- SECTION -->` and `<!-- end -->`, where SECTION is one of compare.py's.
"""

import re
import sys
from argparse import Namespace

from command import machine, run
from compare import SECTIONS
from jobs import HERE
from plot import draw_all_reduce
from report import Result, cell

PAGE, PLOT = HERE.parent / "docs/performance.md", HERE.parent / "docs/speed.svg"
MARKED = re.compile(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)

# Rows that the terminal shows and the page does not.
DETAIL = re.compile(r".*: (intel-mpi|mpich|openmpi|fastest form)|best MPI / bare")


def markdown(name: str, result: Result) -> str:
    rows = [row for row in result.rows if not DETAIL.match(str(row[0]))]
    table = [result.columns, ["---", *["---:"] * (len(result.columns) - 1)], *rows]
    lines = [f"{result.title}, on an {machine()['processor']} (`compare.py {name}`):", ""]
    lines += [f"| {' | '.join(map(cell, row))} |" for row in table]
    lines += ["", "| Figure | Measured | Target |", "| --- | ---: | --- |"]
    for figure in result.figures:
        verdict = "" if figure.met else ", **missed**"
        target = f"{figure.relation} {figure.target:g} {figure.unit}".strip()
        lines.append(
            f"| {figure.name} | {f'{figure.value:.3g} {figure.unit}'.strip()} | {target}{verdict} |"
        )
    return "\n".join([f"<!-- {name} -->", *lines, "<!-- end -->"])


def main() -> int:
    marked = MARKED.findall(PAGE.read_text())
    if unknown := set(sys.argv[1:]) - set(marked):
        sys.exit(f"the page has no table {min(unknown)!r}; choose from {', '.join(marked)}")
    usual = dict.fromkeys(("rounds", "sizes", "collectives", "contenders", "model"))
    for name in sys.argv[1:] or marked:
        result = SECTIONS[name](Namespace(**usual, allocator="keeping"))
        print(text := markdown(name, result), flush=True)
        page = PAGE.read_text()
        (old,) = (match[0] for match in MARKED.finditer(page) if match[1] == name)
        PAGE.write_text(page.replace(old, text))
        if name == "all-reduce":
            draw_all_reduce(result.samples, PLOT)
    return 0


if __name__ == "__main__":
    run(main)
