"""The sections that time calls through `torch.distributed`."""

from argparse import Namespace
from contextlib import ExitStack
from operator import truediv
from statistics import geometric_mean, median

from harness.interleave import Series, measure, paired, take_turns
from harness.jobs import Job
from harness.report import Figure, Result

from plait.cli.sizes import size_name
from sections.speed import KIB, SIZES, tabulate

FORMS = [
    *("all_gather", "all_gather_single", "reduce_scatter", "reduce_scatter_single"),
    *("all_to_all", "all_to_all_single", "broadcast"),
]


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


def overhead(options: Namespace) -> Result:
    names = ["plait-dist", "plait-tensor", "idle"]
    timings = measure(names, 2, options.sizes or [8, KIB], options.rounds or 201)
    result = tabulate("What the backend adds to a small all-reduce, 2 ranks", timings)
    gaps = {
        nbytes: median(a - b - c for a, b, c in zip(*(at[n].rounds for n in names), strict=True))
        for nbytes, at in timings.items()
    }
    result.rows.append([" - ".join(names), *gaps.values()])
    result.figures = [
        Figure(f"The backend's own time, {size_name(nbytes)}", gap, "at most", 2, "µs")
        for nbytes, gap in gaps.items()
        if nbytes <= KIB
    ]
    return result
