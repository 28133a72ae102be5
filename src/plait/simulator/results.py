"""What a simulation finds. Times are in seconds from the start of the call."""

from dataclasses import dataclass, field
from typing import NamedTuple

from plait._util.text import counted
from plait._util.units import bytes_text, seconds_text
from plait.language.schedule import Schedule
from plait.simulator.bounds import Bound
from plait.topology import Link, Topology
from plait.topology.links import Route


@dataclass(slots=True)
class Message:
    """One slice of one send. `send` and `receive` number steps as `Schedule.steps` does."""

    sender: int
    receiver: int
    send: int
    receive: int
    slice: int
    nbytes: float
    route: Route
    posted: float  # When it is ready to leave.
    start: float = 0.0  # When the first link takes it.
    arrival: float = 0.0  # Of its last byte.


class LinkUse(NamedTuple):
    link: Link
    nbytes: float
    messages: int
    busy: float  # As a share of the whole time.


class CriticalPath(NamedTuple):
    """The messages that each had to wait for the one before, up to the end, and their time."""

    messages: list[Message]
    hops: int  # Links crossed.
    latency: float
    transfer: float
    queueing: float  # For links that others were using.
    work: float  # By ranks' cores.

    def shares(self) -> list[str]:
        """Those of its four times that are not zero, as in "2 us latency"."""
        times = zip(self._fields[2:], self[2:], strict=True)
        return [f"{seconds_text(time)} {name}" for name, time in times if time > 1e-12]


@dataclass(frozen=True, eq=False)
class Simulation:
    """`schedule` has no loans. `starts` and `ends` have all steps, slice after slice."""

    schedule: Schedule
    topology: Topology
    nbytes: int
    slices: int
    seconds: float
    bound: Bound
    critical_path: CriticalPath = field(repr=False)
    links: list[LinkUse] = field(repr=False)  # In the order of the topology's.
    messages: list[Message] = field(repr=False)
    starts: list[float] = field(repr=False)
    ends: list[float] = field(repr=False)

    @property
    def over_bound(self) -> float:
        """The time as a multiple of the lower bound, or infinity if only the bound is 0."""
        if self.bound.seconds:
            return self.seconds / self.bound.seconds
        return float("inf") if self.seconds else 1.0

    def link_name(self, link: Link) -> str:
        return " -> ".join(map(self.topology.vertex_name, link[:2]))

    def __str__(self) -> str:
        path, used = self.critical_path, [use for use in self.links if use.messages]
        lines = [
            f"{self.schedule.name} {self.schedule.collective.name} of {bytes_text(self.nbytes)} "
            f"on {self.topology}" + (f", in {self.slices} slices" if self.slices > 1 else ""),
            f"  time           {seconds_text(self.seconds)}",
            f"  lower bound    {seconds_text(self.bound.seconds)}, from {self.bound.reason}",
        ]
        if self.bound.seconds:
            lines.append(f"  over the bound {self.over_bound:.2f} times")
        if path.messages:
            stops = [f"{message.sender}>{message.receiver}" for message in path.messages]
            stops[8:-1] = ["..."] * (len(stops) > 9)
            messages, links = counted(len(path.messages), "message"), counted(path.hops, "link")
            lines += [
                f"  critical path  {messages} over {links}: {', '.join(path.shares())}",
                f"                 {' '.join(stops)}",
            ]
        if used:
            busiest = max(used, key=lambda use: (use.busy, use.nbytes))
            mean = sum(use.busy for use in self.links) / len(self.links)
            lines.append(
                f"  links          {len(used)} of {len(self.links)} used, {mean:.0%} busy on "
                f"average; the busiest, {self.link_name(busiest.link)}, {busiest.busy:.0%}"
            )
        return "\n".join(lines)
