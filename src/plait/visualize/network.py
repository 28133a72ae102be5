"""The drawing of a topology, on which both formats put link use and chunks."""

import math
import re
from xml.etree.ElementTree import Element

from plait.simulator import Simulation
from plait.visualize.arrangements import corners
from plait.visualize.curves import beginning, trace
from plait.visualize.layout import lay_out
from plait.visualize.markup import BUSY, FAINT, INK, PAPER, WASH, box, clipped, label, line, tag
from plait.visualize.moves import Frame, Move
from plait.visualize.words import link_details, vertex_title

_RADIUS = 15.0
_NAME_LENGTH = 13
_ROOMY = 620  # The diagonal to which a small drawing grows if chunks would crowd it.


class Network:
    """It fills `size`, from the origin, and has room for the moves."""

    def __init__(self, simulation: Simulation, moves: list[Move], frames: list[Frame]) -> None:
        self._simulation, self._topology = simulation, simulation.topology
        placed, self._hosts = lay_out(self._topology)
        links = [use.link for use in simulation.links]
        boxed = {vertex for host in self._hosts for vertex in host}
        self._names = [
            clipped(re.sub(r"^host\d+/", "", name) if vertex in boxed else name, _NAME_LENGTH)
            for vertex, name in enumerate(self._topology.switches, self._topology.ranks)
        ]
        self._halves = [_RADIUS * (1 + 1j)] * self._topology.ranks
        self._halves += [complex(max(len(name) * 2.9 + 6, 14), 11) for name in self._names]
        points = [placed[vertex] for vertex in range(len(placed))]
        if any(len(frame.moves) > len(links) / 2 for frame in frames):
            low, high = corners(points)
            spread = max(min(_ROOMY / abs(high - low), 2), 1)
            points = [point * spread for point in points]
        curves = trace(links, points, self._halves)
        margin = 52 + 48j if self._hosts else 20 + 20j
        edges = [p + s * margin for p in points for s in (1, -1)]
        edges += [
            p + s * (h + 4) for p, h in zip(points, self._halves, strict=True) for s in (1, -1)
        ]
        chip = max((move.size for move in moves), key=abs, default=0j) + 2 + 2j
        edges += [p + s * chip for curve in curves for p in curve for s in (1, -1)]
        low, high = corners(edges)
        self.size = high - low
        self._points = [point - low for point in points]
        self.curves = [[point - low for point in curve] for curve in curves]
        self.widths = _widths([link.bandwidth for link in links], len(links) / len(points))

    def hosts(self) -> Element:
        group = tag("g", class_="hosts")
        for number, vertices in enumerate(self._hosts):
            low, high = corners(
                [self._points[v] + s * self._halves[v] for v in vertices for s in (1, -1)]
            )
            name = f"host {self._topology.hosts[vertices[0]]}"
            is_upper = 2 * number < len(self._hosts)
            y = low.imag - 18 if is_upper else high.imag + 18
            group.append(box(low - 16 - 28j, high - low + 32 + 56j, rx=8, fill=WASH))
            group.append(label(name, complex(low.real - 8, y)))
        return group

    def links(self) -> Element:
        paths = [
            line(curve, stroke_width=width, data_tip=link_details(self._simulation, use))
            for curve, width, use in zip(
                self.curves, self.widths, self._simulation.links, strict=True
            )
        ]
        return tag("g", paths, class_="links", fill="none", stroke=FAINT)

    def use(self) -> Element:
        """Each link is a gauge, which fills from its source."""
        paths = [
            line(beginning(curve, use.busy), stroke_width=width)
            for curve, width, use in zip(
                self.curves, self.widths, self._simulation.links, strict=True
            )
            if use.busy
        ]
        return tag("g", paths, class_="use", fill="none", stroke=BUSY)

    def vertices(self) -> Element:
        group, ranks = tag("g", class_="vertices", text_anchor="middle"), self._topology.ranks
        for vertex, (at, half) in enumerate(zip(self._points, self._halves, strict=True)):
            if vertex < ranks:
                shape = tag("circle", cx=at.real, cy=at.imag, r=_RADIUS, fill=PAPER, stroke=INK)
                name = label(str(vertex), at, 13, font_weight="bold")
            else:
                shape = box(at - half, 2 * half, fill=PAPER, stroke=INK)
                name = label(self._names[vertex - ranks], at, 9)
            group.append(tag("g", [shape, name], data_tip=vertex_title(self._topology, vertex)))
        return group

    def with_use(self) -> list[Element]:
        return [self.hosts(), self.links(), self.use(), self.vertices()]


def _widths(bandwidths: list[float], degree: float) -> list[float]:
    """By the root of the bandwidth, since one machine's links may differ a hundredfold."""
    finite = {each for each in bandwidths if each < math.inf}
    fastest = max(finite, default=1) * (4 if math.inf in bandwidths else 1)
    widest = (4.5 if len(set(bandwidths)) > 1 else 3) * min(1, 8 / max(degree, 1)) ** 0.7
    return [widest * max(min(each / fastest, 1) ** 0.5, 0.2) for each in bandwidths]
