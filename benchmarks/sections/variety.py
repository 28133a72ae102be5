"""The sections that show whether Plait's lead holds away from the headline cases."""

from argparse import Namespace
from contextlib import ExitStack
from operator import truediv
from statistics import geometric_mean

from harness.interleave import Series, measure, paired, start, take_turns
from harness.peers import MPI
from harness.report import Figure, Result

from plait.cli.sizes import size_name
from sections.speed import OTHERS, SIZES, Timings, against_mpi, at_copy_limit, tabulate, time_forms

FORMS = ["all_reduce", *OTHERS]

# An odd number of elements. So is each rank's share, in the collectives that have shares.
BETWEEN = [92, 4_092, 60_012, 120_012, 1_000_012, 15_000_012]


def gains(title: str, timings: dict[str, Timings]) -> Result:
    sizes = list(next(iter(timings.values())))
    result = Result(title, ["Best MPI / Plait", *map(size_name, sizes), "Geometric mean"], [])
    for form, by_size in timings.items():
        part = tabulate(form, by_size)
        if ratios := against_mpi(part, by_size, "plait").values():
            result.rows.append([form, *ratios, geometric_mean(ratios)])
        result.samples[form] = part.samples
    return result


def between(options: Namespace) -> list[Result]:
    timings = time_forms(options, FORMS, sizes := options.sizes or BETWEEN)
    result = gains("Float32 of odd lengths between the usual sizes, 2 ranks", timings)
    for form, *ratios, _ in result.rows:
        excused = at_copy_limit(timings[form])
        if rest := [(x, n) for n, x in zip(sizes, ratios, strict=True) if n not in excused]:
            ratio, nbytes = min(rest)
            name = f"{form} against the best MPI, worst odd size ({size_name(nbytes)})"
            result.figures.append(Figure(name, ratio, "at least", 1.0, "x"))
    rows = [
        [f"{form} / bare", *(paired(truediv, at["plait"], at["bare"]) for at in by_size.values())]
        for form, by_size in timings.items()
        if {"plait", "bare"} <= set(by_size[sizes[0]])
    ]
    title = "Plait's time over the bare copy's, at those lengths"
    copies = Result(title, ["Call", *map(size_name, sizes)], rows)
    return [result, copies] if rows else [result]


def fresh(options: Namespace) -> Result:
    timings = time_forms(options, FORMS, options.sizes or SIZES, "fresh")
    return gains("Writing the input anew and then the call, float32, 2 ranks", timings)


def time_types(options: Namespace, entrants: dict[str, tuple[str, str]]) -> Timings:
    """Each entrant is a contender and a type, and all have as many bytes."""
    with ExitStack() as stack:
        jobs = {name: stack.enter_context(start(name, 2)) for name in dict(entrants.values())}
        timings = {
            nbytes: {key: Series(jobs[name], nbytes, of) for key, (name, of) in entrants.items()}
            for nbytes in options.sizes or SIZES
        }
        take_turns([list(at.values()) for at in timings.values()], options.rounds or 11)
    return timings


def bfloat16(options: Namespace) -> Result:
    """The MPI standard has no bfloat16, so theirs is float32."""
    entrants = {name: (name, "float32") for name in MPI}
    entrants |= {name: (name, "bfloat16") for name in ("plait", "plait-shared")}
    timings = time_types(options, entrants)
    result = tabulate("Plait's bfloat16 all-reduce against MPI's float32, 2 ranks", timings)
    for name in ("plait", "plait-shared"):
        against_mpi(result, timings, name)
    return result


def deepspeed(options: Namespace) -> Result:
    types = ("float32", "bfloat16")
    entrants = {f"{n}, {of}": (n, of) for of in types for n in ("deepspeed", "plait-tensor")}
    timings = time_types(options, entrants)
    result = tabulate("All-reduce of tensors against DeepSpeed's, 2 ranks", timings)
    for of in types:
        pairs = [(at[f"deepspeed, {of}"], at[f"plait-tensor, {of}"]) for at in timings.values()]
        result.rows.append([f"DeepSpeed / Plait, {of}", *(paired(truediv, *p) for p in pairs)])
    return result


def oneccl(options: Namespace) -> Result:
    timings = measure(["oneccl", "plait"], 2, options.sizes or SIZES, options.rounds or 11)
    result = tabulate("Float32 all-reduce in place against oneCCL's, 2 ranks", timings)
    ratios = (paired(truediv, at["oneccl"], at["plait"]) for at in timings.values())
    result.rows.append(["oneCCL / Plait", *ratios])
    return result
