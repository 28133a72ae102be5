"""The sections that time calls in shared memory, against MPI and the bare loop."""

from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from operator import sub, truediv
from statistics import geometric_mean

from harness.interleave import (
    BARE,
    CONTENDERS,
    PLAIT,
    Series,
    fastest,
    measure,
    paired,
    promising,
    start,
    take_turns,
)
from harness.jobs import Job, JobError
from harness.peers import MPI, YIELDING_MPI
from harness.report import Figure, Result
from ranks import bare_copy

from plait.cli.sizes import size_name

KIB, MIB = 1 << 10, 1 << 20
SIZES = [8, KIB, 16 * KIB, 256 * KIB, 4 * MIB, 64 * MIB]

OTHERS = [
    "reduce_scatter",
    "reduce",
    "all_gather",
    "all_to_all",
    "broadcast",
    "gather",
    "scatter",
    "send",
]

COPY_MARGIN = 0.1  # Plait may lose to an MPI where both are this near the bare copy.

Timings = dict[int, dict[str, Series]]


def chosen(options: Namespace, usual: list[str], possible: list[str] = CONTENDERS) -> list[str]:
    names = [name for name in possible if name in (options.contenders or usual)]
    if not names:
        raise JobError(f"this section needs one of these contenders: {', '.join(possible)}")
    return names


def tabulate(title: str, timings: Timings) -> Result:
    names = list(next(iter(timings.values())))
    rows = [[name, *(at[name].median for at in timings.values())] for name in names]
    if "bare" in names:
        rows.append(
            ["bare: fastest form", *(at["bare"].form.split()[-1] for at in timings.values())]
        )
    samples = {name: {n: at[name].rounds for n, at in timings.items()} for name in names}
    return Result(title, ["µs a call", *map(size_name, timings)], rows, samples=samples)


def against_mpi(result: Result, timings: Timings, name: str) -> dict[int, float]:
    """How many times as fast as the best MPI `name` is at each size, also added as a row."""
    ratios = {}
    for nbytes, at in timings.items():
        if name not in at or not (rivals := [at[mpi] for mpi in MPI if mpi in at]):
            return {}
        ratios[nbytes] = min(paired(truediv, rival, at[name]) for rival in rivals)
    result.rows.append([f"best MPI / {name}", *ratios.values()])
    return ratios


def caveat(timings: Timings, rivals: list[str] = MPI) -> str:
    """The targets are set for the usual sizes and every MPI; a narrower run must say so."""
    whole = list(timings) == SIZES and all(mpi in timings[SIZES[0]] for mpi in rivals)
    return "" if whole else " (chosen sizes or peers)"


def is_at_limit(ours: Series, bare: Series) -> bool:
    return paired(lambda time, limit: time - 1.15 * limit, ours, bare) <= 0.2


def judged(
    name: str, ratios: dict[int, float], mean: float, worst: float, at_limit: Sequence[int] = ()
) -> list[Figure]:
    """A size at which the bare loop is hardly faster cannot be the worst."""
    if not ratios:
        return []
    figures = [
        Figure(f"{name}, geometric mean", geometric_mean(ratios.values()), "at least", mean, "x")
    ]
    if open_sizes := [nbytes for nbytes in ratios if nbytes not in at_limit]:
        nbytes = min(open_sizes, key=ratios.__getitem__)
        name = f"{name}, worst size ({size_name(nbytes)})"
        figures.append(Figure(name, ratios[nbytes], "at least", worst, "x"))
    return figures


def all_reduce(options: Namespace) -> Result:
    names = chosen(options, [name for name in CONTENDERS if name != "plait-dist"])
    timings = measure(names, 2, options.sizes or SIZES, options.rounds or 21)
    result = tabulate("Float32 all-reduce in place, 2 ranks", timings)
    # The ordinary loop works on shared arrays too, and is the faster one for short ones.
    for name, loops, mean, worst in [("plait", ["bare"], 3, 1.2), ("plait-shared", BARE, 4, 2)]:
        ratios = against_mpi(result, timings, name)
        at_limit = []
        if {name, *loops} <= set(names):
            at_limit = [
                n for n, at in timings.items() if all(is_at_limit(at[name], at[b]) for b in loops)
            ]
            marks = ("yes" if nbytes in at_limit else "no" for nbytes in timings)
            result.rows.append([f"{name} is at the limit", *marks])
        result.figures += judged(
            f"{name} against the best MPI{caveat(timings)}", ratios, mean, worst, at_limit
        )
    for name in BARE:
        against_mpi(result, timings, name)
    return result


def small(options: Namespace) -> Result:
    names = chosen(options, ["plait", "plait-tensor", "bare"])
    timings = measure(names, 2, options.sizes or [8, KIB], options.rounds or 201)
    result = tabulate("Small all-reduces against the bare C loop, 2 ranks", timings)
    for name, kind in (("plait", "NumPy array"), ("plait-tensor", "Tensor")):
        if name in names and "bare" in names:
            gaps = {nbytes: paired(sub, at[name], at["bare"]) for nbytes, at in timings.items()}
            result.rows.append([f"{name} - bare", *gaps.values()])
            result.figures += [
                Figure(f"{kind} beyond the bare loop, {size_name(n)}", gap, "at most", 0.5, "µs")
                for n, gap in gaps.items()
                if n <= KIB
            ]
    return result


def bare_copies(job: Job, form: str, nbytes: int) -> list[Series]:
    """Less those that fail, as they do where the kernel lets no process read another's memory."""
    forms = [f"{form} {how}" for how in bare_copy.forms(nbytes)]
    right = [each for each in forms if not any(job.ask("wrong", nbytes, each))]
    return promising([Series(job, nbytes, each) for each in right])


def time_forms(
    options: Namespace, forms: list[str], sizes: list[int], *more: str
) -> dict[str, Timings]:
    """Of Plait, the MPIs and the fastest bare copy. `more` is for the ranks' program."""
    possible = [*MPI, "plait"] if more else [*MPI, "plait", "bare"]
    names, forms = chosen(options, possible, possible), options.collectives or forms
    with ExitStack() as stack:
        jobs = {name: stack.enter_context(start(name, 2, "every", *more)) for name in names}
        bare = jobs.pop("bare", None)
        groups = {}
        for form, nbytes in product(forms, sizes):
            groups[form, nbytes] = [Series(job, nbytes, form) for job in jobs.values()]
            if bare and form in bare_copy.CALLS:
                groups[form, nbytes] += bare_copies(bare, form, nbytes)
        take_turns(list(groups.values()), options.rounds or 9)
    return {form: {n: fastest(groups[form, n]) for n in sizes} for form in forms}


def at_copy_limit(timings: Timings) -> list[int]:
    """The sizes at which Plait and the best MPI both take about the bare copy's time."""

    def is_near(at: dict[str, Series], names: list[str]) -> bool:
        ratios = [paired(truediv, at[name], at["bare"]) for name in names if name in at]
        return bool(ratios) and abs(min(ratios) - 1) <= COPY_MARGIN

    return [
        nbytes
        for nbytes, at in timings.items()
        if "bare" in at and is_near(at, ["plait"]) and is_near(at, MPI)
    ]


def others(options: Namespace) -> Result:
    sizes = options.sizes or SIZES
    timings = time_forms(options, OTHERS, sizes)
    result = Result("Float32, 2 ranks", ["µs a call", *map(size_name, sizes)], [])
    for form, by_size in timings.items():
        part = tabulate(form, by_size)
        ratios = against_mpi(part, by_size, "plait")
        result.rows += [[f"{form}: {name}", *cells] for name, *cells in part.rows]
        result.samples[form] = part.samples
        name = f"{form} against the best MPI{caveat(by_size)}"
        targets = (2.5, 1.2) if "reduce" in form else (1.5, 1.0)
        result.figures += judged(name, ratios, *targets, at_copy_limit(by_size))
    return result


def oversubscribed(options: Namespace, ranks: int) -> Result:
    # The bare loop is for two ranks, and never yields.
    names = chosen(options, ["gloo", *YIELDING_MPI, "plait"], ["gloo", *YIELDING_MPI, *PLAIT])
    timings = measure(names, ranks, options.sizes or SIZES, options.rounds or 11)
    result = tabulate(f"Float32 all-reduce in place, {ranks} ranks on 2 cores", timings)
    name = f"{ranks} ranks on 2 cores against the best MPI{caveat(timings, YIELDING_MPI)}"
    result.figures += judged(name, against_mpi(result, timings, "plait"), 1.5, 1.0)
    return result
