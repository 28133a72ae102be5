"""A row for each rank, with a bar for each message that it sends."""

import math
from xml.etree.ElementTree import Element

from plait._util.units import seconds_text
from plait.simulator import Simulation
from plait.visualize.markup import FAINT, INK, PAPER, WASH, box, clipped, label, line, tag
from plait.visualize.moves import Move

_MAX_TRACKS = 8  # More messages at once than this overlap.
_TOP, _AXIS = 18.0, 24.0

LEGEND = (
    "A bar is a message, in its sender's row and named by its chunk, from leaving to arrival. "
    "The heavy line is the critical path, and a thin one under a row is work by the rank's core."
)


class Timeline:
    """It fills `size`, from the origin. Time runs from `left` to `right`."""

    def __init__(self, simulation: Simulation, moves: list[Move], width: float) -> None:
        self._simulation, self._moves, topology = simulation, moves, simulation.topology
        self._names = [
            clipped(f"{rank} {topology.labels[rank]}", 14) if topology.labels else f"rank {rank}"
            for rank in range(topology.ranks)
        ]
        self.left, self.right = max(map(len, self._names)) * 6.5 + 10, width - 24
        self._tracks = _tracks(moves, topology.ranks)
        self._depth = max(self._tracks, default=0) + 1
        self._row = max(min(self._depth * 13 + 6, 560 / topology.ranks), 11.0)
        self._bottom = _TOP + self._row * topology.ranks
        self.size = complex(width, self._bottom + _AXIS)

    def draw(self) -> list[Element]:
        return [self._axes(), self._work(), *self._bars(), self._bound(), self._critical_path()]

    def _x(self, time: float) -> float:
        return self.left + (self.right - self.left) * time / (self._simulation.seconds or 1)

    def _axes(self) -> Element:
        group = tag("g", class_="axes")
        for rank, name in enumerate(self._names):
            corner = complex(self.left, _TOP + rank * self._row)
            if rank % 2 == 0:
                group.append(box(corner, complex(self.right - self.left, self._row), fill=WASH))
            group.append(label(name, corner - 6 + 0.5j * self._row, 10, text_anchor="end"))
        for time in _ticks(self._simulation.seconds):
            foot = complex(self._x(time), self._bottom + 4)
            group.append(line([complex(foot.real, _TOP), foot], stroke=FAINT, stroke_width=0.5))
            text = seconds_text(time) if time else "0"
            group.append(label(text, foot + 9j, 10, text_anchor="middle"))
        return group

    def _bound(self) -> Element:
        group = tag("g")
        if bound := self._simulation.bound.seconds:
            x = self._x(bound)
            ends = [complex(x, 2), complex(x, self._bottom)]
            group.append(line(ends, class_="bound", stroke=INK, stroke_dasharray="4 3"))
            shift, anchor = (-4, "end") if x > self.left + 80 else (4, "start")
            group.append(label("lower bound", complex(x + shift, 8), 10, text_anchor=anchor))
        return group

    def _work(self) -> Element:
        simulation = self._simulation
        ranks = [site.rank for site, _ in simulation.schedule.steps()]
        strokes = [
            f"M{self._x(start):.1f} {_TOP + (ranks[task % len(ranks)] + 1) * self._row - 1:.1f}"
            f"H{self._x(end):.1f}"
            for task, (start, end) in enumerate(
                zip(simulation.starts, simulation.ends, strict=True)
            )
            if end > start
        ]
        return tag("path", d="".join(dict.fromkeys(strokes)) or None, class_="work", stroke=INK)

    def _place(self, number: int) -> tuple[complex, complex]:
        message, height = self._moves[number].message, (self._row - 4) / self._depth
        y = _TOP + message.sender * self._row + 1.5 + self._tracks[number] * height
        x = self._x(message.start)
        return complex(x, y), complex(max(self._x(message.arrival) - x, 0.5), height)

    def _bars(self) -> list[Element]:
        bars, names = tag("g", class_="bars", stroke=PAPER), tag("g", class_="names")
        for number, move in enumerate(self._moves):
            corner, size = self._place(number)
            edge = min(size.real / 8, size.imag / 8, 1.0)
            bars.append(box(corner, size, fill=move.colour, stroke_width=edge, data_move=number))
            texts = f"{move.name} to rank {move.message.receiver}", move.name
            fitting = [text for text in texts if size.real > len(text) * 5.2 + 4]
            if fitting and size.imag >= 8.5:
                names.append(label(fitting[0], corner + size / 2, 9, text_anchor="middle"))
        return [bars, names]

    def _critical_path(self) -> Element:
        """It runs around the bars, clear of their names."""
        points = []
        for number in (k for k, move in enumerate(self._moves) if move.is_critical):
            corner, size = self._place(number)
            if min(size.real, size.imag) > 7:
                points += [corner, corner + size.real, corner + size, corner + 1j * size.imag]
            points += [corner, corner + size.real]
        group = tag("g", class_="path", fill="none")
        if points:
            group.append(line(points, class_="halo", stroke=PAPER, stroke_width=4.5))
            group.append(line(points, class_="critical", stroke=INK, stroke_width=2.2))
        return group


def _tracks(moves: list[Move], ranks: int) -> list[int]:
    """For each move, the first track of its row that is free."""
    free, tracks = [[0.0] * _MAX_TRACKS for _ in range(ranks)], [0] * len(moves)
    for number in sorted(range(len(moves)), key=lambda k: moves[k].message.start):
        message = moves[number].message
        waits = [max(time - message.start * (1 + 1e-9), 0) for time in free[message.sender]]
        tracks[number] = waits.index(min(waits))
        free[message.sender][tracks[number]] = message.arrival
    return tracks


def _ticks(seconds: float) -> list[float]:
    if not seconds:
        return [0.0]
    unit = 10.0 ** math.floor(math.log10(seconds / 8))
    step = next(unit * k for k in (1, 2, 5, 10) if seconds / (unit * k) < 8.5)
    return [k * step for k in range(int(seconds / step * (1 + 1e-9)) + 1)]
