"""The sections on several hosts: loopback TCP, slow links, and many ranks."""

from argparse import Namespace
from itertools import product
from operator import truediv
from statistics import median

from harness import peers
from harness.interleave import Series, measure, paired
from harness.jobs import Job, Launcher, direct
from harness.layouts import new_cluster, placed
from harness.report import Figure, Result

from plait._util.text import counted
from plait.cli.sizes import size_name
from plait.language.collectives import COLLECTIVES
from sections.speed import KIB, MIB, chosen

TCP_SIZES = [*(8 * 4**power for power in range(12)), 64 * MIB]
RATE = 1e9  # Bits a second.


def start_over_tcp(name: str, ranks: int) -> Job:
    if name == "openmpi":
        usual = peers.launcher(name, ranks, oversubscribed=False)
        launcher = Launcher(usual.command, usual.environment | peers.over_tcp("lo"))
        return Job(name, ranks, ["all_reduce", "mpi"], [launcher])
    return Job(name, ranks, ["all_reduce", name], direct(ranks, {"PLAIT_TRANSPORT": "tcp"}))


def tcp(options: Namespace) -> Result:
    possible = ["plait", "openmpi", "gloo"]
    names, sizes = chosen(options, possible, possible), options.sizes or TCP_SIZES
    timings = measure(names, 2, sizes, options.rounds or 21, start_over_tcp)
    result = Result(
        "Float32 all-reduce in place over loopback TCP, 2 ranks",
        ["µs a call", *names],
        [[size_name(n), *(at[name].median for name in names)] for n, at in timings.items()],
        samples={name: {n: at[name].rounds for n, at in timings.items()} for name in names},
    )
    note = "" if sizes == TCP_SIZES else " (chosen sizes)"
    for rival, title, target in (("openmpi", "Open MPI", 1), ("gloo", "Gloo", 2)):
        if {rival, "plait"} <= set(names):
            ratios = [paired(truediv, at[rival], at["plait"]) for at in timings.values()]
            result.columns.append(f"{rival} / plait")
            for row, ratio in zip(result.rows, ratios, strict=True):
                row.append(ratio)
            worst, nbytes = min(zip(ratios, sizes, strict=True))
            name = f"Loopback TCP against {title}, at the worst size, {size_name(nbytes)}{note}"
            result.figures.append(Figure(name, worst, "at least", target, "x"))
    return result


def shaped(options: Namespace) -> Result:
    columns = ["Layout", "Size", "Limit, ms", "Plait, ms", "Plait, % of limit"]
    columns += ["Plain TCP, % of limit", "Must send, MiB", "Counted, MiB"]
    result = Result("Float32 all-reduce in place on links of 1 Gbit/s", columns, [])
    for encrypts, (hosts, each) in product((False, True), ((4, 1), (2, 2))):
        layout = f"{hosts} hosts x {counted(each, 'rank')}" + (", encrypted" if encrypts else "")
        settings = {"PLAIT_ENCRYPT": str(int(encrypts))}
        for nbytes in options.sizes or [64 * MIB]:
            # What every host must send, and receive, however many ranks it has.
            least = 2 * (hosts - 1) * nbytes // hosts
            limit = 8 * least / RATE * 1e3
            samples = on_slow_links(hosts, each, nbytes, least, options.rounds or 5, settings)
            plait, plain, sent = map(median, samples.values())
            shares = [100 * limit / plait, 100 * limit / plain]
            row = [layout, size_name(nbytes), limit, plait, *shares, least / MIB, sent / MIB]
            result.rows.append(row)
            name = f"{layout}, {size_name(nbytes)}"
            result.samples[name] = samples
            result.figures.append(Figure(f"{name}, of 1 Gbit/s", shares[0], "at least", 90, "%"))
    return result


def on_slow_links(
    count: int, each: int, nbytes: int, least: int, rounds: int, settings: dict[str, str]
) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {"plait ms": [], "plain ms": [], "most bytes sent": []}
    with new_cluster() as cluster:
        hosts = [cluster.host(rate=RATE) for _ in range(count)]
        places = [host for host in hosts for _ in range(each)]
        addresses = [host.address() for host in hosts]
        with (
            Job("plait", len(places), ["all_reduce", "plait"], placed(places, settings)) as job,
            Job("plain TCP", count, ["stream", *addresses], placed(hosts)) as plain,
        ):
            series = Series(job, nbytes, "")
            plain.ask("connect")
            for _ in range(1 + rounds):
                before = [host.sent() for host in hosts]
                samples["plait ms"].append(series.burst() / 1e3)
                sent = max(host.sent() - start for host, start in zip(hosts, before, strict=True))
                samples["most bytes sent"].append(sent / 2)  # An untimed call precedes the timed.
                starts, ends = zip(*plain.ask("exchange", least), strict=True)
                samples["plain ms"].append((max(ends) - min(starts)) / 1e6)
    return {name: values[1:] for name, values in samples.items()}  # The first opens connections.


def scale(options: Namespace) -> Result:
    collectives = options.collectives or list(COLLECTIVES)
    sizes = options.sizes or [256, 64 * KIB, 4 * MIB]
    with new_cluster() as cluster:
        places = [host for host in [cluster.host() for _ in range(8)] for _ in range(8)]
        with Job("plait", len(places), ["every", "plait"], placed(places)) as job:
            wrong = {c: sum(sum(job.ask("wrong", n, c)) for n in sizes) for c in collectives}

    return Result(
        "Results of 64 processes on 8 hosts",
        ["Collective", "Wrong elements"],
        [[collective, wrong[collective]] for collective in collectives],
        [Figure("Wrong elements, 64 processes on 8 hosts", sum(wrong.values()), "at most", 0)],
    )
