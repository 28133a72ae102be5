"""The sections on JAX: collectives that one device does not need, and those between processes."""

from argparse import Namespace
from contextlib import ExitStack
from itertools import product
from operator import truediv

from harness.interleave import Series, paired, take_turns
from harness.jobs import Job
from harness.report import Figure, Result
from harness.sweep import matching

from plait.cli.sizes import size_name
from sections.speed import MIB

PSUM_GAINS = {4096: 5, MIB: 5, 16 * MIB: 3}
CORES = {"own": "a core each", "both": "both cores"}
COLUMNS = [f"{name}, {cores}" for name, cores in product(("gloo", "plait"), CORES.values())]
COLUMNS += ["best gloo / worst plait"]
OTHERS = ["all_gather", "psum_scatter", "all_to_all", "ppermute"]
OTHER_SIZES = [4_088, 1_000_008, 15_000_008]  # Each share has an odd number of elements.


def one_device(options: Namespace) -> Result:
    forms = {"none": "No collectives", "plait": "plait.jax.jit", "jax": "jax.jit"}
    with Job("jax", 1, ["frameworks.one_device_jax"]) as job:
        cases = {
            nbytes: {form: Series(job, nbytes, form) for form in forms}
            for nbytes in options.sizes or [4096, 64 * 1024, MIB]
        }
        take_turns([list(case.values()) for case in cases.values()], options.rounds or 201)
    columns = ["µs a call", *forms.values(), "Plait / none", "JAX / none"]
    result = Result("32 collectives between elementwise operations, on one device", columns, [])
    for nbytes, case in cases.items():
        ratios = [paired(truediv, case[form], case["none"]) for form in ("plait", "jax")]
        result.rows.append([size_name(nbytes), *(s.median for s in case.values()), *ratios])
    ratio, where = max((row[-2], row[0]) for row in result.rows)
    title = f"JAX on one device, against no collectives, at the worst: {where}"
    result.figures.append(Figure(title, ratio, "at most", 1.05, "x"))
    return result


def against_gloo(options: Namespace, cases: list[tuple[str, int]], rounds: int) -> list[list]:
    """For each collective and size: the times of `COLUMNS`, and their ratio."""
    with ExitStack() as stack:
        jobs = {
            (name, cores): stack.enter_context(
                Job(name, 2, ["frameworks.jax_collectives", name, cores])
            )
            for name, cores in product(("gloo", "plait"), CORES)
        }
        groups = [{key: Series(job, n, form) for key, job in jobs.items()} for form, n in cases]
        take_turns([list(group.values()) for group in groups], options.rounds or rounds)
    return [
        [
            *(series.median for series in group.values()),
            min(paired(truediv, group["gloo", a], group["plait", b]) for a in CORES for b in CORES),
        ]
        for group in groups
    ]


def psum(options: Namespace) -> Result:
    sizes = options.sizes or PSUM_GAINS
    rows = against_gloo(options, [("psum", nbytes) for nbytes in sizes], 31)
    result = Result("lax.psum of float32, 2 processes", ["µs a call", *COLUMNS], [])
    for nbytes, row in zip(sizes, rows, strict=True):
        result.rows.append([size_name(nbytes), *row])
        if target := PSUM_GAINS.get(nbytes):
            title = f"lax.psum of {size_name(nbytes)} against Gloo"
            result.figures.append(Figure(title, row[-1], "at least", target, "x"))
    return result


def other_collectives(options: Namespace) -> Result:
    names = matching(options, OTHERS)
    cases = list(product(names, options.sizes or OTHER_SIZES))
    rows = against_gloo(options, cases, 9)
    rows = [[name, size_name(n), *row] for (name, n), row in zip(cases, rows, strict=True)]
    name, size, *_, ratio = min(rows, key=lambda row: row[-1])
    title = f"JAX's other collectives against Gloo, worst case ({name}, {size})"
    return Result(
        "JAX's other collectives on float32, 2 processes",
        ["µs a call", "Input", *COLUMNS],
        rows,
        [Figure(title, ratio, "at least", 1.2, "x")],
    )
