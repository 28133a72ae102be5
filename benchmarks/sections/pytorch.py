"""The sections that time calls through `torch.distributed`."""

from argparse import Namespace
from contextlib import ExitStack
from importlib.metadata import version
from operator import sub, truediv
from statistics import geometric_mean, median

from harness.interleave import Series, measure, paired, take_turns
from harness.jobs import Job
from harness.report import Figure, Result
from harness.sweep import gains, sweep, tabulate
from ranks.sweep.pytorch import CASES

from plait.cli.sizes import size_name
from sections.speed import KIB, SIZES

FORMS = [
    *("all_gather", "all_gather_single", "reduce_scatter", "reduce_scatter_single"),
    *("all_to_all", "all_to_all_single", "broadcast"),
]
SMALL_FORMS = [
    *("all_reduce", "reduce", "barrier", "gather", "scatter", *FORMS),
    *("async all_reduce, wait", "async all_reduce, future"),
]
DDP = "DDP step of four small layers, less its compute"


def collectives(options: Namespace) -> Result:
    sizes, rounds = options.sizes or SIZES, options.rounds or 9
    sums = measure(["gloo", "plait-dist"], 2, sizes, rounds)
    pairs = {"all_reduce": [list(at.values()) for at in sums.values()]}
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(Job(b, 2, ["frameworks.collectives", b])) for b in ("gloo", "plait")
        ]
        pairs |= {form: [[Series(job, n, form) for job in jobs] for n in sizes] for form in FORMS}
        take_turns([pairs[form][at] for at in range(len(sizes)) for form in FORMS], rounds)

    title = "Float32 collectives through torch.distributed, 2 ranks"
    result = Result(title, ["µs a call, or ratio", *map(size_name, sizes), "Geometric mean"], [])
    note = "" if sizes == SIZES else " (chosen sizes)"
    for form, by_size in pairs.items():
        ratios = [paired(truediv, *pair) for pair in by_size]
        for name, series in zip(("Gloo", "Plait"), zip(*by_size, strict=True), strict=True):
            result.rows.append([f"{form}, {name}", *(each.median for each in series), None])
            result.samples[f"{form}, {name}"] = {each.nbytes: each.rounds for each in series}
        mean, target = geometric_mean(ratios), 40 if form == "all_reduce" else 12
        result.rows.append([f"{form}, Gloo / Plait", *ratios, mean])
        result.figures += [
            Figure(f"{form} against Gloo, geometric mean{note}", mean, "at least", target, "x"),
            Figure(f"{form} against Gloo, worst size{note}", min(ratios), "at least", 3, "x"),
        ]
    return result


def fixed_costs(options: Namespace) -> Result:
    """PyTorch's own share of each figure is that of a backend which does nothing."""
    (nbytes, *_), rounds = options.sizes or [KIB], options.rounds or 101
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(Job(b, 2, ["frameworks.small_calls", b])) for b in ("plait", "idle")
        ]
        rows = {form: [Series(job, nbytes, form) for job in jobs] for form in SMALL_FORMS}
        steps = [*(Series(job, nbytes, "ddp") for job in jobs), Series(jobs[0], nbytes, "compute")]
        take_turns([*rows.values(), steps], rounds)

    title = f"Calls of {size_name(nbytes)} through torch.distributed {version('torch')}, 2 ranks"
    result = Result(title, ["µs", "Plait", "idle", "Plait - idle"], [])
    times = {form: [series.rounds for series in pair] for form, pair in rows.items()}
    times[DDP] = [list(map(sub, series.rounds, steps[2].rounds)) for series in steps[:2]]
    for form, (ours, idle) in times.items():
        result.rows.append([form, median(ours), median(idle), median(map(sub, ours, idle))])
        target = 130 if form == DDP else 12 if "async" in form else 7
        result.figures.append(Figure(form, median(ours), "at most", target, "µs"))
        result.samples[form] = {"plait": ours, "idle": idle}
    return result


def other_forms(options: Namespace) -> Result:
    cells = sweep(options, "sweep.pytorch", CASES, ["gloo"])
    title = "Other calls through torch.distributed, beside the communicator's own, 2 ranks"
    result = tabulate(title, cells, "Gloo", "own")
    result.figures += gains(options, cells, 1.2, 12, "Gloo")
    return result
