"""The section that runs schedules on shaped links, beside what the simulator predicts."""

import pickle
import tempfile
from argparse import Namespace
from statistics import median

import numpy as np
from harness.jobs import Job
from harness.layouts import Cluster, Place, new_cluster, placed
from harness.report import Figure, Result

import plait
from plait.cli.sizes import size_name

RANKS = 4
RATE, SLOW = 400e6, 50e6  # Bits a second. Two cores can feed all links at once at this rate.
LINKS = f"bandwidth={RATE:.0f}bit/s,latency=20us,transport=tcp"

# Each with its topology, and what runs on it.
NETWORKS = {
    "switch": (
        f"switch:{RANKS},{LINKS}",
        "all_reduce=ring all_reduce=two_shot all_reduce=recursive_doubling all_gather=ring "
        "broadcast=binomial broadcast=chain all_to_all=direct",
    ),
    "ring": (
        f"ring:{RANKS},{LINKS}",
        "all_reduce=ring all_gather=ring all_gather=two_way_ring all_gather=synthesized",
    ),
    "slow-link": (
        f"ring:{RANKS},{LINKS},slow=0-1:{SLOW:.0f}bit/s",
        "all_gather=ring all_gather=synthesized all_reduce=ring all_reduce=synthesized",
    ),
}


def build(cluster: Cluster, topology: plait.topology.Topology) -> list[Place]:
    if topology.switches:
        return [cluster.host(rate=RATE) for _ in range(RANKS)]
    places = [cluster.host() for _ in range(RANKS)]
    for link in topology.links:
        if link.source < link.target:
            cluster.wire(places[link.source], places[link.target], 8 * link.bandwidth)
    return places


def schedule_of(source: str, topology: plait.topology.Topology, nbytes: int) -> plait.Schedule:
    collective, name = source.split("=")
    if name == "synthesized":
        return plait.synthesize(collective, topology, nbytes)
    return plait.compile(plait.algorithms.get(collective, name), topology)


def measure(network: str, sizes: list[int], rounds: int) -> Result:
    topology = plait.load_topology(NETWORKS[network][0])
    keys = [(source, nbytes) for source in NETWORKS[network][1].split() for nbytes in sizes]
    cases = [(schedule_of(source, topology, nbytes), nbytes) for source, nbytes in keys]
    with new_cluster() as cluster, tempfile.NamedTemporaryFile() as file:
        pickle.dump(cases, file)
        file.flush()
        launchers = placed(build(cluster, topology))
        with Job("plait", RANKS, ["predictions", file.name], launchers) as job:
            spans = np.array([job.ask("round") for _ in range(rounds)])
    # By round, rank and case. All hosts share one clock.
    samples = (spans[..., 1].max(axis=1) - spans[..., 0].min(axis=1)).T
    measured = dict(zip(keys, map(median, samples), strict=True))
    rows = []
    for (source, nbytes), (schedule, _) in zip(keys, cases, strict=True):
        predicted, real = (
            plait.simulate(schedule, topology, nbytes).seconds,
            measured[source, nbytes],
        )
        rows.append(
            [source, size_name(nbytes), 1e3 * real, 1e3 * predicted, 100 * (predicted / real - 1)]
        )
    figures = [
        Figure(f"Worst error, {network}", max(abs(row[-1]) for row in rows), "at most", 15, "%")
    ]
    if network == "slow-link":
        gains = (
            measured[source.replace("synthesized", "ring"), nbytes] / measured[source, nbytes]
            for source, nbytes in keys
            if "synthesized" in source
        )
        figures.append(Figure("Ring / synthesised, at least", min(gains), "at least", 1))
    columns = ["Schedule", "Size", "Measured ms", "Predicted ms", "Error %"]
    title = NETWORKS[network][0].replace(f",{LINKS}", "")
    return Result(f"On `{title}`", columns, rows, figures, {"seconds": samples.tolist()})


def predictions(options: Namespace) -> list[Result]:
    sizes = options.sizes or [4 << 20, 16 << 20]
    return [measure(network, sizes, options.rounds or 5) for network in NETWORKS]
