"""The section on every collective on bare metal, in containers and on separate hosts."""

import sys
from argparse import Namespace
from contextlib import ExitStack
from itertools import product
from operator import truediv
from statistics import geometric_mean

from harness.command import hardware
from harness.interleave import Series, paired, take_turns
from harness.jobs import BENCHMARKS, Job
from harness.layouts import new_cluster
from harness.report import Figure, Result
from harness.sites import BARE, SHARING, Site, make_sites, start

from plait.cli.sizes import size_name
from plait.language.collectives import COLLECTIVES
from sections.speed import KIB, MIB, chosen

LIBRARIES = {"plait": "Plait", "openmpi": "Open MPI", "gloo": "Gloo"}
SIZES = [8, 16 * KIB, 256 * KIB, 4 * MIB]
PLOT = BENCHMARKS.parent / "build/placements.png"
ROUNDS = 5
CLOSER = 7  # A difference of 10% takes this many times the rounds to see.

Case = tuple[str, int]  # A collective and a size.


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


def placements(options: Namespace) -> list[Result]:
    from harness.plot import draw  # No other section needs Matplotlib.

    cases = list(product(options.collectives or COLLECTIVES, options.sizes or SIZES))
    libraries, rounds = chosen(options, [*LIBRARIES], [*LIBRARIES]), options.rounds or ROUNDS
    note = " (chosen sizes or collectives)" if options.sizes or options.collectives else ""
    with new_cluster() as cluster, ExitStack() as stack:
        sites = make_sites(cluster, stack)
        results = [survey(sites, libraries, cases, rounds)]
        if "plait" in libraries:
            results.append(containers(sites, cases, CLOSER * rounds, note))
    draw(results[0].samples, f"Float32 collectives on 2 ranks, {hardware()}", PLOT)
    print(f"The plot is in {PLOT}", file=sys.stderr)
    return results
