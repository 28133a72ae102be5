"""The sections that time all-reduce: against MPI, against the bare loop, and short of cores."""

from argparse import Namespace
from operator import sub, truediv
from statistics import geometric_mean

from interleave import BARE, CONTENDERS, PLAIT, Series, measure, paired
from jobs import JobError
from peers import MPI, YIELDING_MPI
from report import Figure, Result, size_name

KIB, MIB = 1 << 10, 1 << 20
SIZES = [8, KIB, 16 * KIB, 256 * KIB, 4 * MIB, 64 * MIB]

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
        rows.append(["bare: fastest form", *(at["bare"].form for at in timings.values())])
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


def all_reduce(options: Namespace) -> Result:
    names = chosen(options, [name for name in CONTENDERS if name != "plait-dist"])
    timings = measure(names, 2, options.sizes or SIZES, options.rounds or 21)
    result = tabulate("Float32 all-reduce in place, 2 ranks", timings)
    if ratios := against_mpi(result, timings, "plait"):
        name = f"NumPy arrays against the best MPI, geometric mean{caveat(timings)}"
        result.figures.append(Figure(name, geometric_mean(ratios.values()), "at least", 1.7, "x"))
    for nbytes, ratio in against_mpi(result, timings, "plait-shared").items():
        if nbytes >= 256 * KIB:
            name = f"comm.empty arrays against the best MPI, {size_name(nbytes)}{caveat(timings)}"
            result.figures.append(Figure(name, ratio, "at least", 3, "x"))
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


def oversubscribed(options: Namespace) -> Result:
    # The bare loop is for two ranks, and never yields.
    names = chosen(options, ["gloo", *YIELDING_MPI, "plait"], ["gloo", *YIELDING_MPI, *PLAIT])
    timings = measure(names, 4, options.sizes or SIZES, options.rounds or 11)
    result = tabulate("Float32 all-reduce in place, 4 ranks on 2 cores", timings)
    note = caveat(timings, YIELDING_MPI)
    for nbytes, ratio in against_mpi(result, timings, "plait").items():
        name = f"4 ranks on 2 cores against the best MPI, {size_name(nbytes)}{note}"
        result.figures.append(Figure(name, ratio, "at least", 1, "x"))
    return result
