"""Messages as they are drawn, and the moments at which to look at them."""

from typing import NamedTuple

from plait.simulator import Simulation
from plait.simulator.results import Message
from plait.visualize.chunks import Chunks, Load

# Short of the middle, where opposite directions would meet, and a route through a switch bends.
_MOMENT = 0.36


class Move(NamedTuple):
    message: Message
    loads: list[Load]
    is_critical: bool

    @property
    def name(self) -> str:
        names = [load.chunk.name for load in self.loads]
        return ",".join(names if len(names) < 3 else [names[0], "…"])

    @property
    def size(self) -> complex:
        return complex(len(self.name) * 7 + 10, 18)

    @property
    def colour(self) -> str:
        return self.loads[0].chunk.colour

    @property
    def share(self) -> float:
        return min(load.share for load in self.loads)


class Frame(NamedTuple):
    """What users see as a step."""

    time: float
    moves: list[int]  # Those that no earlier frame has.


def find_moves(simulation: Simulation, chunks: Chunks) -> list[Move]:
    critical = set(map(id, simulation.critical_path.messages))
    return [Move(m, chunks.loads[m.send], id(m) in critical) for m in simulation.messages]


def find_frames(simulation: Simulation) -> list[Frame]:
    """The fewest moments that catch every message on its way."""
    messages, noise = simulation.messages, simulation.seconds * 1e-9
    groups: list[list[int]] = []
    closes: list[float] = []
    for number in sorted(range(len(messages)), key=lambda k: messages[k].start):
        message = messages[number]
        if groups and message.start < closes[-1] - noise:
            groups[-1].append(number)
            closes[-1] = min(closes[-1], message.arrival)
        else:
            groups.append([number])
            closes.append(message.arrival)
    opens = [messages[group[-1]].start for group in groups]
    return [
        Frame(first + (last - first) * _MOMENT, group)
        for first, last, group in zip(opens, closes, groups, strict=True)
    ]


def whereabouts(message: Message, time: float) -> tuple[int, float]:
    """A link and a share of its length, at an even pace. The page's script does the same."""
    span = message.arrival - message.start
    hops = len(message.route) * min((time - message.start) / span if span else _MOMENT, 0.999)
    return message.route[int(hops)], 0.12 + 0.76 * (hops % 1)
