"""Measure again, and rewrite the tables of docs/reference/performance.md and the README's plot.

    python benchmarks/page.py                   # every table, in about an hour
    python benchmarks/page.py gpt2 idle
    python benchmarks/page.py --text alice29.txt

Tables stand between `<!-- ARGUMENTS -->` and `<!-- end -->`, where ARGUMENTS are for compare.py.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from compare import lacking
from harness.command import run
from harness.jobs import BENCHMARKS
from harness.report import cell, figure_row

PAGE, PLOT = (
    BENCHMARKS.parent / "docs/reference/performance.md",
    BENCHMARKS.parent / "docs/reference/speed.svg",
)
MARKED = re.compile(r"<!-- ([\w -]+) -->\n.*?<!-- end -->", re.DOTALL)

# Of the tables that are too long for the page, the rows that it shows, with tabs between cells.
SHOWN = {
    "all-reduce": r"(?!bare: |best MPI / bare|.* is at the limit)",
    "small": r"(?!bare: )",
    "others": r".*plait",
    "bfloat16": r".*plait",
    "async": r"(?!.*\t120012 B\t)",
    "objects": r"(?!gather_object|scatter_object|.*(, int|, float32|\t1000 B)\t)",
    "strided": r".*\t4000012 B\t",
    "calls": r"barrier|.*\t120012 B\t",
    "types": r"(int8|int64|bfloat16|float8_e4m3fn|float64|longdouble|complex64)\t",
    "torch-calls": r"(?!.*\t1000012 B\t)",
    "jax-calls": r".*\t1000008 B\t",
    "torch": r".*Gloo / Plait",
    "placements": r"all_reduce\t.*\t(Plait|Open MPI)\t",
    "reproducible": r".*\t(16 KiB|4 MiB)\t",
    "synthesis": r"(?!(mesh|torus):(2x2|3x3|5x5|3x7|4x4x4)\t)",
    **dict.fromkeys(["choice", "churn", "faults", "idle", "memory", "scale"], "$^"),
}

# The figures that the page shows under a section's tables. The others only repeat a cell of those.
SUMMARIES = {
    **dict.fromkeys(["all-reduce", "oversubscribed", "oversubscribed-8", "others"], "geometric"),
    **dict.fromkeys(["choice", "churn", "faults", "idle", "memory", "scale"], ""),
    **dict.fromkeys(["ddp", "fsdp2", "growth", "placements"], ""),
    **dict.fromkeys(["objects", "strided", "calls", "types", "torch-calls", "jax-calls"], ""),
    "async": "against",
    "gpt2": "time",
    **dict.fromkeys(["vllm", "vllm-hosts"], "texts"),
    "perplexity": "against 1 rank",
    "predictions": "Ring / synthesised",
}


def table(columns: list[str], rows: list[list[Any]]) -> list[str]:
    cells = [columns, ["---", *["---:"] * (len(columns) - 1)], *rows]
    return ["", *(f"| {' | '.join(map(cell, row))} |" for row in cells)] if rows else []


def markdown(arguments: str, more: str, processor: str, results: list[dict[str, Any]]) -> str:
    section = arguments.split()[0]
    shown = re.compile(SHOWN.get(section, ""))
    lines = [f"<!-- {arguments} -->", f"`compare.py {arguments}{more}` ({processor})"]
    for result in results:
        if rows := [row for row in result["rows"] if shown.match("\t".join(map(cell, row)))]:
            lines += ["", f"{result['title']}:", *table(result["columns"], rows)]
    figures = [
        figure_row(**figure)
        for result in results
        for figure in result["figures"]
        if section in SUMMARIES and SUMMARIES[section] in figure["name"]
    ]
    return "\n".join([*lines, *table(["Figure", "Measured"], figures), "<!-- end -->"])


def remake(arguments: str, text: Path | None) -> bool:
    """In a process of its own, so that no section inherits another's memory."""
    command = [sys.executable, BENCHMARKS / "compare.py", *arguments.split(), "--json"]
    done = subprocess.run([*command, *["--text", text] * bool(text)], stdout=subprocess.PIPE)
    if done.returncode or not done.stdout:
        return False
    report = json.loads(done.stdout)
    (results,) = report["sections"].values()
    more = f" --text {text.name}" if arguments == "perplexity" else ""
    new = markdown(arguments, more, report["machine"]["processor"], results)
    PAGE.write_text(
        MARKED.sub(lambda old: new if old[1] == arguments else old[0], PAGE.read_text())
    )
    if arguments == "all-reduce":
        from harness.plot import draw_all_reduce

        draw_all_reduce(results[0]["samples"], PLOT)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="all by default")
    parser.add_argument("--text", type=Path, metavar="FILE", help="for perplexity")
    options = parser.parse_args()
    marked = {arguments: arguments.split()[0] for arguments in MARKED.findall(PAGE.read_text())}
    if unknown := set(options.sections) - set(marked.values()):
        parser.error(f"no table of {min(unknown)!r}; choose from {', '.join(marked.values())}")
    failed = []
    for arguments, section in marked.items():
        if options.sections and section not in options.sections:
            continue
        if reason := lacking(section, options.text):
            print(f"The table of {section} stays as it is: {reason}", file=sys.stderr)
        elif not remake(arguments, options.text):
            failed.append(arguments)
    if failed:
        print(f"These failed, and stay as they are: {', '.join(failed)}", file=sys.stderr)
    return 2 if failed else 0


if __name__ == "__main__":
    run(main)
