"""The section on PLAIT_REPRODUCIBLE: the same all-reduces with and without it, taking turns."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from operator import truediv

from harness.interleave import Series, paired, take_turns
from harness.jobs import Job, direct
from harness.layouts import Place, new_cluster, placed
from harness.report import Result

from plait.cli.sizes import size_name
from sections.network import RATE
from sections.speed import KIB, MIB

SIZES = [64, 16 * KIB, 512 * KIB, 4 * MIB]
TYPES = ["float32", "bfloat16"]
LAYOUTS = [(1, 2), (1, 4), (4, 1), (2, 2), (2, 4)]  # Hosts, and ranks on each.


def cost(options: Namespace) -> Result:
    columns = ["Layout", "Type", "Size", "Off, µs", "On, µs", "On / off"]
    columns += ["Sent off, sizes", "Sent on, sizes"]
    title = "All-reduce with and without PLAIT_REPRODUCIBLE; between hosts, links of 1 Gbit/s"
    result = Result(title, columns, [])
    for hosts, each in LAYOUTS:
        layout = f"{hosts} host{'s' * (hosts > 1)} x {each} rank{'s' * (each > 1)}"
        for off, on, sent in compare(hosts, each, options.sizes or SIZES, options.rounds or 5):
            case = [layout, on.form, size_name(on.nbytes)]
            result.rows.append([*case, off.median, on.median, paired(truediv, on, off), *sent])
            result.samples[", ".join(case)] = {"off": off.rounds, "on": on.rounds}
    return result


def compare(
    count: int, each: int, sizes: list[int], rounds: int
) -> Iterator[tuple[Series, Series, list[float | None]]]:
    with ExitStack() as stack:
        hosts: list[Place] = []
        if count > 1:
            cluster = stack.enter_context(new_cluster())
            hosts = [cluster.host(rate=RATE) for _ in range(count)]
        places, jobs = [host for host in hosts for _ in range(each)], []
        for switch in "01":
            settings = {"PLAIT_REPRODUCIBLE": switch}
            launchers = placed(places, settings) if places else direct(each, settings)
            job = Job(f"PLAIT_REPRODUCIBLE={switch}", count * each, ["sums", switch], launchers)
            jobs.append(stack.enter_context(job))
        pairs = [[Series(job, n, name) for job in jobs] for name in TYPES for n in sizes]
        take_turns(pairs, rounds)
        for off, on in pairs:
            yield off, on, [most_sent(series, hosts) for series in (off, on)]


def most_sent(series: Series, hosts: list[Place]) -> float | None:
    """What the busiest host sends in one call, headers included, in sizes of the array."""
    if not hosts:
        return None
    before = [host.sent() for host in hosts]
    series.job.ask("once", series.nbytes, series.form)
    return max(h.sent() - start for h, start in zip(hosts, before, strict=True)) / series.nbytes
