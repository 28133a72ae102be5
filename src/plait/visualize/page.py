"""A page that needs nothing but itself. What stands still is drawn here, the rest by its script."""

import base64
import hashlib
import html
import json
from collections.abc import Iterable
from importlib.resources import files
from string import Template
from xml.etree.ElementTree import Element, tostring

from plait._util.text import visible
from plait._util.units import bytes_text
from plait.simulator import Simulation
from plait.visualize import words
from plait.visualize.chunks import Chunks
from plait.visualize.markup import tag
from plait.visualize.moves import Move, find_frames, find_moves
from plait.visualize.network import Network
from plait.visualize.timeline import LEGEND, Timeline

_SCRIPTS = ("traffic.js", "holdings.js", "player.js")
_BUSIEST = 12


def page(simulation: Simulation) -> str:
    chunks, frames = Chunks(simulation), find_frames(simulation)
    moves = find_moves(simulation, chunks)
    network, timeline = Network(simulation, moves, frames), Timeline(simulation, moves, 1200)
    data = {
        "seconds": simulation.seconds,
        "frames": frames,
        "moves": [_move(simulation, move) for move in moves],
        "holdings": _holdings(chunks, simulation.slices),
        "axis": [timeline.left, timeline.right, timeline.size.imag],
    }
    stage = [network.hosts(), network.links(), tag("g", id="routes"), network.vertices()]
    facts = [tag("div", [tag("dt", k), tag("dd", v)]) for k, v in words.facts(simulation)]
    style, script = _source("page.css"), "\n".join(map(_source, _SCRIPTS))
    return Template(_source("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        # Only "<" can end a script element, or change how its end is found.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        title=html.escape(visible(words.title(simulation))),
        facts=_html(tag("dl", facts)),
        stage=_drawing(
            "stage", "Chunks on the links", [*stage, tag("g", id="chips")], network.size
        ),
        use=_drawing("use", "Link use", network.with_use(), network.size),
        use_summary=html.escape(words.use_summary(simulation)),
        busiest=_html(tag("tbody", _busiest(simulation))),
        timeline=_drawing("timeline", "Timeline", timeline.draw(), timeline.size),
        timeline_legend=html.escape(LEGEND),
    )


def _source(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _html(element: Element) -> str:
    return tostring(element, "unicode", short_empty_elements=False)


def _drawing(name: str, description: str, parts: list[Element], size: complex) -> str:
    view = f"0 0 {size.real:.0f} {size.imag:.0f}"
    return _html(tag("svg", parts, id=name, viewBox=view, role="img", aria_label=description))


def _move(simulation: Simulation, move: Move) -> dict[str, object]:
    return {
        "start": move.message.start,
        "arrival": move.message.arrival,
        "route": move.message.route,
        "name": move.name,
        "colour": move.colour,
        "share": round(move.share, 4),
        "critical": move.is_critical,
        "tip": visible(words.move_details(simulation, move)),
    }


def _holdings(chunks: Chunks, slices: int) -> list[list[dict[str, object]]]:
    """For each rank, a cell for each chunk that it ever has, with its history."""
    histories: list[dict[str, list[object]]] = [{} for _ in chunks.inputs]
    for gain in chunks.gains():
        text = str(gain.load) + (
            f", in {gain.slices} of {slices} slices" if gain.slices < slices else ""
        )
        is_partial = gain.share < 1 and gain.load.chunk.contributors > 1
        entry = gain.time, gain.share, is_partial, text
        histories[gain.rank].setdefault(gain.load.chunk.name, []).append(entry)
    known = chunks.in_order()
    columns = {chunk.name: column for column, chunk in enumerate(known)}
    # In an all-to-all each rank sees few of the chunks, and a column for each would waste the room.
    is_packed = len(known) > max(2 * max(map(len, histories)), 16)
    rows = []
    for history, outputs in zip(histories, chunks.outputs, strict=True):
        wanted = {chunk.name for chunk in outputs}
        names = sorted(history, key=lambda name: (name not in wanted, columns[name]))
        rows.append(
            [
                {
                    "column": position if is_packed else columns[name],
                    "name": name,
                    "colour": known[columns[name]].colour,
                    "wanted": name in wanted,
                    "history": history[name],
                }
                for position, name in enumerate(names)
            ]
        )
    return rows


def _busiest(simulation: Simulation) -> Iterable[Element]:
    used = [use for use in simulation.links if use.messages]
    for use in sorted(used, key=lambda use: (-use.busy, -use.nbytes))[:_BUSIEST]:
        cells = (
            simulation.link_name(use.link),
            words.speed(use.link.bandwidth),
            f"{use.messages:,}",
            bytes_text(use.nbytes),
            f"{use.busy:.0%}",
        )
        yield tag("tr", [tag("td", cell) for cell in cells])
