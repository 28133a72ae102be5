"""The section on several hosts of one rank each, against Open MPI."""

from argparse import Namespace
from contextlib import ExitStack
from operator import truediv
from statistics import geometric_mean

from harness import peers
from harness.interleave import Series, paired, take_turns
from harness.jobs import Job, Launcher, direct
from harness.report import Figure, Result

from plait.cli.sizes import size_name
from sections.speed import MIB

HOSTS = 8
FORMS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
SIZES = [*(8 * 8**power for power in range(8)), 64 * MIB]


def hosts(options: Namespace) -> Result:
    sizes, usual = options.sizes or SIZES, peers.launcher("openmpi", HOSTS, oversubscribed=True)
    rival = Launcher(usual.command, usual.environment | peers.over_tcp("lo"))
    with ExitStack() as stack:
        own = direct(HOSTS, {"PLAIT_TRANSPORT": "tcp"})
        jobs = [
            stack.enter_context(Job("openmpi", HOSTS, ["every", "mpi"], [rival])),
            stack.enter_context(Job("plait", HOSTS, ["every", "plait"], own)),
        ]
        timings = {
            form: [[Series(job, nbytes, form) for job in jobs] for nbytes in sizes]
            for form in options.collectives or FORMS
        }
        take_turns([pair for row in timings.values() for pair in row], options.rounds or 9)
    title = f"Float32 on {HOSTS} hosts of one rank, over loopback TCP"
    result = Result(title, ["Open MPI / Plait", *map(size_name, sizes), "Geometric mean"], [])
    for form, row in timings.items():
        ratios = [paired(truediv, *pair) for pair in row]
        result.rows.append([form, *ratios, geometric_mean(ratios)])
        result.samples[form] = {
            each.job.name + f" {each.nbytes}": each.rounds for pair in row for each in pair
        }
        worst, nbytes = min(zip(ratios, sizes, strict=True))
        result.figures += [
            Figure(f"{form}, geometric mean", geometric_mean(ratios), "at least", 1.7, "x"),
            Figure(f"{form}, at the worst size, {size_name(nbytes)}", worst, "at least", 1.1, "x"),
        ]
    return result
