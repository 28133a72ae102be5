"""A static figure for print. It has no style sheet, which many converters would ignore."""

import textwrap
from xml.etree.ElementTree import Element, tostring

from plait._util.text import visible
from plait._util.units import seconds_text
from plait.simulator import Simulation
from plait.visualize import words
from plait.visualize.chunks import Chunks
from plait.visualize.curves import Curve, beginning
from plait.visualize.markup import INK, PAPER, box, label, line, tag
from plait.visualize.moves import Frame, Move, find_frames, find_moves, whereabouts
from plait.visualize.network import Network
from plait.visualize.timeline import LEGEND, Timeline

_MARGIN, _WIDTH = 12, 696.0
_MAX_FRAMES = 16
_USUAL_SCALE, _MIN_SCALE = 0.6, 0.5  # Below the least, chunks' names cannot be read in print.
_MAX_HEIGHT = 1100  # Of all frames together.


class _Sheet:
    """Parts go one under another."""

    def __init__(self) -> None:
        self.parts: list[Element] = []
        self.y = float(_MARGIN)

    def write(self, text: str, size: float = 11, weight: str | None = None) -> None:
        letter = size * (0.66 if weight else 0.54)
        for row in textwrap.wrap(visible(text), int(_WIDTH / letter)):
            at = complex(_MARGIN, self.y + size * 0.7)
            self.parts.append(label(row, at, size, font_weight=weight))
            self.y += size * 1.4

    def section(self, heading: str, caption: str) -> None:
        self.y += 12
        self.write(heading, 12, "bold")
        self.write(caption, 10)
        self.y += 6

    def put(self, name: str, parts: list[Element], x: float = 0, scale: float = 1) -> None:
        where = f"translate({_MARGIN + x:.1f} {self.y:.1f}) scale({scale:.3f})"
        self.parts.append(tag("g", parts, id=name, transform=where))


def figure(simulation: Simulation) -> str:
    moves, frames = find_moves(simulation, Chunks(simulation)), find_frames(simulation)
    sheet, network = _Sheet(), Network(simulation, moves, frames)
    sheet.write(words.title(simulation), 14, "bold")
    for name, fact in words.facts(simulation):
        sheet.write(f"{name}: {fact}")

    sheet.section("Link use", words.use_summary(simulation))
    scale = min(_WIDTH / network.size.real, 560 / network.size.imag, 1)
    sheet.put("link-use", network.with_use(), (_WIDTH - network.size.real * scale) / 2, scale)
    sheet.y += network.size.imag * scale

    if frames:
        _add_frames(sheet, network, moves, frames)

    sheet.section("Timeline", LEGEND)
    timeline = Timeline(simulation, moves, _WIDTH)
    sheet.put("timeline", timeline.draw())
    width, height = round(_WIDTH + 2 * _MARGIN), round(sheet.y + timeline.size.imag + _MARGIN)
    root = tag(
        "svg",
        [tag("title", words.title(simulation)), box(0j, complex(width, height), fill=PAPER)],
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width} {height}",
        width=width,
        height=height,
        font_family="Helvetica, Arial, sans-serif",
        fill=INK,
    )
    root.extend(sheet.parts)
    for element in root.iter():
        element.attrib = {k: v for k, v in element.items() if not k.startswith("data-")}
        element.tail = "\n"
    return tostring(root, "unicode")


def _add_frames(sheet: _Sheet, network: Network, moves: list[Move], frames: list[Frame]) -> None:
    pitch = network.size + 4 + 30j
    columns = max(min(int(_WIDTH / (pitch.real * _USUAL_SCALE)), len(frames)), 1)
    rows, scale = -(-len(frames) // columns), min(_WIDTH / columns / pitch.real, 1)
    if len(frames) > _MAX_FRAMES or scale < _MIN_SCALE or rows * pitch.imag * scale > _MAX_HEIGHT:
        sheet.section(
            "Moves", f"There is no room for the {len(frames)} steps. The HTML page has them."
        )
        return
    caption = "Each box is a chunk on its way."
    if any(move.share < 1 for move in moves):
        caption += " A dashed one is a partial sum, filled by its share of the contributions."
    sheet.section("Moves", f"{caption} Heavy arrows are on the critical path.")
    for number, frame in enumerate(frames):
        heading = label(f"Step {number + 1}, at {seconds_text(frame.time)}", 7j / scale, 10 / scale)
        drawn = _frame(network, [moves[k] for k in frame.moves], frame.time)
        parts = [heading, tag("g", drawn, transform=f"translate(0 {14 / scale:.1f})")]
        sheet.put(f"step-{number + 1}", parts, number % columns * _WIDTH / columns, scale)
        if (number + 1) % columns == 0 or number + 1 == len(frames):
            sheet.y += pitch.imag * scale


def _frame(network: Network, moves: list[Move], time: float) -> list[Element]:
    weights = {link: 1.2 for move in moves for link in move.message.route}
    weights |= {link: 3.5 for move in moves if move.is_critical for link in move.message.route}
    arrows = [_arrow(network.curves[link], weight) for link, weight in weights.items()]
    chips = []
    for move in moves:
        link, share = whereabouts(move.message, time)
        behind, at = (beginning(network.curves[link], s)[-1] for s in (share - 0.02, share))
        chips.append(_chip(move, at, 1j * (at - behind) / (abs(at - behind) or 1)))
    return [network.hosts(), network.links(), *arrows, network.vertices(), *chips]


def _arrow(curve: Curve, weight: float) -> Element:
    tip, before = curve[-1], beginning(curve, 0.95)[-1]
    back = (before - tip) / (abs(before - tip) or 1) * (7 + weight)
    shaft = [point for point in curve if abs(point - tip) > abs(back)] + [tip + back]
    head = line([tip, tip + back * (1 + 0.45j), tip + back * (1 - 0.45j)])
    return tag("g", [line(shaft, fill="none", stroke=INK, stroke_width=weight), head])


def _chip(move: Move, at: complex, right: complex) -> Element:
    """It keeps to the `right` of its link, clear of those that come the other way."""
    size = move.size
    at += complex(right.real * (size.real / 2 - 2), right.imag * (size.imag / 2 - 2))
    corner, empty = at - size / 2, 1j * size.imag * (1 - move.share)
    dashes = "3 2" if move.share < 1 else None
    parts = [
        box(corner, size, fill=PAPER),
        box(corner + empty, size - empty, fill=move.colour),
        box(corner, size, fill="none", stroke=INK, stroke_dasharray=dashes),
        label(move.name, at, 12, text_anchor="middle"),
    ]
    return tag("g", parts, class_="chip")
