"""The sections on JAX: collectives that one device does not need, and those between processes."""

from argparse import Namespace
from contextlib import ExitStack
from operator import truediv

from harness.interleave import Series, paired, take_turns
from harness.jobs import Job
from harness.report import Figure, Result

from plait.cli.sizes import size_name
from sections.speed import MIB

PSUM_GAINS = {4096: 5, MIB: 5, 16 * MIB: 3}
CORES = {"own": "a core each", "both": "both cores"}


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


def psum(options: Namespace) -> Result:
    with ExitStack() as stack:
        jobs = {
            (name, cores): stack.enter_context(Job(name, 2, ["frameworks.psum", name, cores]))
            for name in ("gloo", "plait")
            for cores in CORES
        }
        cases = {
            nbytes: {key: Series(job, nbytes, "") for key, job in jobs.items()}
            for nbytes in options.sizes or PSUM_GAINS
        }
        take_turns([list(case.values()) for case in cases.values()], options.rounds or 31)
    columns = ["µs a call", *(f"{name}, {CORES[cores]}" for name, cores in jobs)]
    result = Result("lax.psum of float32, 2 processes", [*columns, "best gloo / worst plait"], [])
    for nbytes, case in cases.items():
        ratio = min(
            paired(truediv, case["gloo", a], case["plait", b]) for a in CORES for b in CORES
        )
        result.rows.append([size_name(nbytes), *(s.median for s in case.values()), ratio])
        if target := PSUM_GAINS.get(nbytes):
            title = f"lax.psum of {size_name(nbytes)} against Gloo"
            result.figures.append(Figure(title, ratio, "at least", target, "x"))
    return result
