"""Measure every collective on bare metal, in containers and on separate hosts, and plot it.

    python benchmarks/placements.py
    python benchmarks/placements.py --collectives all_reduce --sizes 1K,1M --contenders plait,gloo

It needs the privilege to make namespaces. Run nothing else meanwhile. The exit status is 1 if a
target is missed, and 2 if a contender fails. benchmarks/README.md describes the method.
"""

import argparse
import json
import sys
from contextlib import ExitStack
from itertools import product
from operator import truediv
from pathlib import Path
from statistics import geometric_mean

from command import add_common_options, machine, open_console, run
from interleave import Series, paired, take_turns
from jobs import HERE, Job, JobError
from layouts import new_cluster
from plot import draw
from report import Figure, Result, show_figures, show_table
from sites import BARE, SHARING, Site, make_sites, start
from speed import KIB, MIB

from plait.cli.sizes import size_name
from plait.language.collectives import COLLECTIVES

LIBRARIES = {"plait": "Plait", "openmpi": "Open MPI", "gloo": "Gloo"}
SIZES = [8, 16 * KIB, 256 * KIB, 4 * MIB]
ROUNDS = 5
CLOSER = 7  # A difference of 10% takes this many times the rounds to see.

Case = tuple[str, int]  # A collective and a size.


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_common_options(parser)
    add = parser.add_argument
    add("--contenders", type=lambda text: text.split(","), help=f"of {','.join(LIBRARIES)}")
    add(
        "--plot", type=Path, default=HERE.parent / "build/placements.png", help="the picture's file"
    )
    options = parser.parse_args()
    if unknown := set(options.contenders or []) - set(LIBRARIES):
        parser.error(f"unknown name {min(unknown)!r}; choose from {', '.join(LIBRARIES)}")
    return options


def race(jobs: list[Job], cases: list[Case], rounds: int) -> dict[Case, list[Series]]:
    groups = {(c, nbytes): [Series(job, nbytes, c) for job in jobs] for c, nbytes in cases}
    take_turns(list(groups.values()), rounds)
    return groups


def survey(sites: dict[str, Site], libraries: list[str], cases: list[Case], rounds: int) -> Result:
    """Its samples are by collective, library, placement and size."""
    entrants = list(product(libraries, sites))
    with ExitStack() as stack:
        jobs = [stack.enter_context(start(lib, name, sites[name])) for lib, name in entrants]
        groups = race(jobs, cases, rounds)
    result = Result("Float32 collectives on 2 ranks, µs a call", ["", "Size", "", *sites], [])
    for (collective, nbytes), group in groups.items():
        timings = dict(zip(entrants, group, strict=True))
        for library in libraries:
            medians = [timings[library, name].median for name in sites]
            result.rows.append([collective, size_name(nbytes), LIBRARIES[library], *medians])
            by_site = result.samples.setdefault(collective, {}).setdefault(LIBRARIES[library], {})
            for name in sites:
                by_site.setdefault(name, {})[nbytes] = timings[library, name].rounds
    return result


def containers(sites: dict[str, Site], cases: list[Case], rounds: int, note: str) -> Result:
    """A second job on bare metal shows how far two jobs differ when nothing else does."""
    names = [BARE, SHARING, BARE]
    with ExitStack() as stack:
        jobs = [stack.enter_context(start("plait", name, sites[name])) for name in names]
        groups = race(jobs, cases, rounds)
    columns = [
        "",
        "Size",
        "Bare metal, µs",
        "Containers / bare metal",
        "Bare metal again / bare metal",
    ]
    result = Result("Plait in separate containers with a shared directory", columns, [])
    for (collective, nbytes), (bare, *others) in groups.items():
        ratios = [paired(truediv, other, bare) for other in others]
        result.rows.append([collective, size_name(nbytes), bare.median, *ratios])
        rounds_of = [series.rounds for series in (bare, *others)]
        by_size = result.samples.setdefault(collective, {})
        by_size[nbytes] = dict(zip([BARE, SHARING, "control"], rounds_of, strict=True))
    collective, size, _, worst, _ = max(result.rows, key=lambda row: row[3])
    means = [geometric_mean(row[column] for row in result.rows) for column in (3, 4)]
    result.rows.append(["geometric mean", None, None, *means])
    name = "Containers with a shared directory against bare metal"
    result.figures = [
        Figure(f"{name}, geometric mean{note}", means[0], "at most", 1.1, "x"),
        Figure(f"{name}, at the worst: {collective}, {size}{note}", worst, "at most", 1.1, "x"),
    ]
    return result


def main() -> int:
    options = parse()
    console = open_console(options)
    cases = list(product(options.collectives or COLLECTIVES, options.sizes or SIZES))
    libraries = [name for name in LIBRARIES if name in (options.contenders or LIBRARIES)]
    note = " (chosen sizes or collectives)" if options.sizes or options.collectives else ""
    rounds, results = options.rounds or ROUNDS, {}
    try:
        with new_cluster() as cluster, ExitStack() as stack:
            sites = make_sites(cluster, stack)
            results["placements"] = survey(sites, libraries, cases, rounds)
            if "plait" in libraries:
                results["containers"] = containers(sites, cases, CLOSER * rounds, note)
    except JobError as error:
        print(error, file=sys.stderr)
        return 2

    for result in results.values():
        show_table(console, result.title, result.columns, result.rows)
    if figures := [figure for result in results.values() for figure in result.figures]:
        show_figures(console, figures)
    about = machine()
    console.print(", ".join(f"{key} {value}" for key, value in about.items()), highlight=False)
    if options.json:
        sections = {name: result.as_json() for name, result in results.items()}
        print(json.dumps({"machine": about, "sections": sections}))
    title = f"Float32 collectives on 2 ranks, {about['processor']}"
    draw(results["placements"].samples, title, options.plot)
    print(f"The plot is in {options.plot}", file=sys.stderr)
    return int(not all(figure.met for figure in figures))


if __name__ == "__main__":
    run(main)
