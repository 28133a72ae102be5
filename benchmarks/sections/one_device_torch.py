"""The section on a PyTorch graph whose collectives are all in a group of one rank."""

from argparse import Namespace
from operator import truediv

from harness.interleave import Series, paired, take_turns
from harness.jobs import Job
from harness.report import Figure, Result

from plait.cli.sizes import size_name

SIZES = [16 << 10, 1 << 20]
STEPS = ("inference", "training")
CONTENDERS = {"without": "No collectives", "plait": "plait", "inductor": "Inductor"}


def torch_graph(options: Namespace) -> Result:
    with Job("plait", 1, ["frameworks.one_device_torch"]) as job:
        cases = {
            f"{step}, {size_name(nbytes)}": {
                name: Series(job, nbytes, f"{name} {step}") for name in CONTENDERS
            }
            for step in STEPS
            for nbytes in options.sizes or SIZES
        }
        take_turns([list(case.values()) for case in cases.values()], options.rounds or 101)
    columns = ["µs a step", *CONTENDERS.values(), "plait / none", "Inductor / none"]
    result = Result("A compiled PyTorch graph with 32 collectives, on one rank", columns, [])
    ratios = []
    for what, case in cases.items():
        ours, theirs = (paired(truediv, case[n], case["without"]) for n in ("plait", "inductor"))
        result.rows.append([what, *(series.median for series in case.values()), ours, theirs])
        result.samples[what] = {name: series.rounds for name, series in case.items()}
        ratios.append((ours, what))
    worst, what = max(ratios)
    title = f"PyTorch on one rank against the code without collectives, at the worst: {what}"
    result.figures.append(Figure(title, worst, "at most", 1.05, "x"))
    return result
