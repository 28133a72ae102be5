"""What the pictures say in words. In details, " | " separates lines."""

import math

from plait._util.units import bandwidth_text, bytes_text, seconds_text
from plait.simulator import Simulation
from plait.simulator.results import LinkUse
from plait.topology import Topology
from plait.visualize.moves import Move

_MAX_LOADS = 6


def title(simulation: Simulation) -> str:
    schedule = simulation.schedule
    return (
        f"{schedule.name}: {schedule.collective.name} of {bytes_text(simulation.nbytes)} "
        f"on {simulation.topology}"
    )


def facts(simulation: Simulation) -> list[tuple[str, str]]:
    bound, path = simulation.bound, simulation.critical_path
    over = f", {simulation.over_bound:.2f} times the bound" if bound.seconds else ""
    slices = f", in {simulation.slices} slices" if simulation.slices > 1 else ""
    spent = "".join(f", {share}" for share in path.shares())
    return [
        ("Time", seconds_text(simulation.seconds) + over + slices),
        ("Lower bound", f"{seconds_text(bound.seconds)}, from {bound.reason}"),
        (
            "Critical path",
            f"{len(path.messages)} of {len(simulation.messages):,} messages{spent}",
        ),
        *(("Assumed", assumption) for assumption in simulation.topology.assumptions),
    ]


def speed(bandwidth: float) -> str:
    return bandwidth_text(bandwidth) if bandwidth < math.inf else "unlimited"


def use_summary(simulation: Simulation) -> str:
    if not (uses := simulation.links):
        return "There are no links."
    slowest, fastest = (speed(f(use.link.bandwidth for use in uses)) for f in (min, max))
    widths = f"Thinner is slower: {slowest} to" if slowest != fastest else "All are"
    return (
        f"{sum(use.messages > 0 for use in uses)} of {len(uses)} links are used, the busiest for "
        f"{max(use.busy for use in uses):.0%} of the time. Each is filled from its source for "
        f"the share that it is busy. {widths} {fastest}."
    )


def vertex_title(topology: Topology, vertex: int) -> str:
    name = topology.vertex_name(vertex)
    if vertex >= topology.ranks:
        return name
    return f"rank {vertex}" + (f" ({name})" if topology.labels else "")


def link_details(simulation: Simulation, use: LinkUse) -> str:
    return (
        f"{simulation.link_name(use.link)} | {speed(use.link.bandwidth)}, latency "
        f"{seconds_text(use.link.latency)} | {use.busy:.0%} busy | messages: {use.messages}, "
        f"with {bytes_text(use.nbytes)}"
    )


def move_details(simulation: Simulation, move: Move) -> str:
    message, name = move.message, simulation.topology.vertex_name
    slice = f", slice {message.slice + 1} of {simulation.slices}" if simulation.slices > 1 else ""
    lines = [
        f"rank {message.sender} to rank {message.receiver}: {bytes_text(message.nbytes)}{slice}"
    ]
    lines += [f"chunk {load.chunk.name}, {load}" for load in move.loads[:_MAX_LOADS]]
    if len(move.loads) > _MAX_LOADS:
        lines.append(f"and {len(move.loads) - _MAX_LOADS} more")
    if stops := [name(simulation.links[k].link.target) for k in message.route[:-1]]:
        lines.append(f"through {', '.join(stops)}")
    lines.append(
        f"leaves at {seconds_text(message.start)}, arrives at {seconds_text(message.arrival)}"
    )
    if message.start - message.posted > 1e-12:
        lines.append(f"waited {seconds_text(message.start - message.posted)} for its first link")
    return " | ".join(lines + ["on the critical path"] * move.is_critical)
