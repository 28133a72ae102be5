"""The section on what a group costs to make, and to keep."""

from argparse import Namespace
from contextlib import ExitStack

from harness.interleave import Series, start, take_turns
from harness.jobs import Job, direct
from harness.report import Figure, Result

from plait.cli.sizes import size_name
from sections.speed import KIB, MIB

RANKS, GROUPS, DESCRIPTORS = 8, 1000, 256
SIZES = [8, KIB, MIB]


def groups(options: Namespace) -> list[Result]:
    return [making(options), keeping()]


def making(options: Namespace) -> Result:
    names = ["plait", "openmpi"]
    with ExitStack() as stack:
        jobs = [stack.enter_context(start(name, 2, "groups")) for name in names]
        forms = {
            form: [Series(job, 0, form) for job in jobs] for form in ("split", "split and close")
        }
        take_turns(list(forms.values()), options.rounds or 21)
    return Result(
        "Making a group of 2 ranks",
        ["µs", *names],
        [[form, *(each.median for each in series)] for form, series in forms.items()],
        [
            Figure(f"Time of {form}", own.median, "under", 100, "µs")
            for form, (own, _) in forms.items()
        ],
    )


def keeping() -> Result:
    title = f"{GROUPS:,} live groups of {RANKS} ranks under `ulimit -n {DESCRIPTORS}`"
    result = Result(title, ["After", "Resident KiB a group", "Descriptors of a rank"], [])
    with Job("plait", RANKS, ["groups", "plait", str(DESCRIPTORS)], direct(RANKS)) as job:
        for nbytes in SIZES:
            job.ask("use", nbytes)
        before = [resident for resident, _ in job.ask("held")]
        steps = {"Making them": ("make", GROUPS)}
        steps |= {f"All-reduces of {size_name(n)} on each": ("use", n) for n in SIZES}
        for name, step in steps.items():
            job.ask(*step)
            resident, descriptors = zip(*job.ask("held"), strict=True)
            most = max(now - then for now, then in zip(resident, before, strict=True))
            result.rows.append([name, most / GROUPS / KIB, max(descriptors)])
    most = max(row[1] for row in result.rows)
    result.figures.append(Figure("Memory of a live group", most, "under", 200, "KiB"))
    return result
