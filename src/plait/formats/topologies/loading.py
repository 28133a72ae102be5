"""What a command's `--topology` stands for."""

import os
import re
import sys

from plait._util.text import printable
from plait.formats.text import read_text
from plait.formats.topologies import nccl, reading, smi, xml
from plait.topology import Topology, grammar, shapes
from plait.topology.changes import with_speed

MAX_BYTES = 128 << 20  # Enough for the most links that a topology may have.


def load_topology(source: str | os.PathLike[str]) -> Topology:
    """A shape such as "mesh:4x4", a file, or "-" for standard input. Options follow after commas.

    A file is Plait's TOML, NCCL's or RCCL's XML, or the output of `nvidia-smi topo -m`. Whatever
    cannot be read raises ValueError or OSError.
    """
    if not isinstance(source, str):
        return _read(os.fspath(source))
    if shapes.is_shape(source.partition(",")[0]):
        return grammar.parse(source)
    # A file's name may have commas of its own.
    words = source.split(",")
    paths = (",".join(words[:count]) for count in range(len(words), 0, -1))
    path = next((path for path in paths if os.path.exists(path)), words[0])
    if path != "-" and not os.path.exists(path) and not re.search(r"[/.]", path):
        raise ValueError(f"{shapes.unknown(path)}, or name a file")
    options = words[path.count(",") + 1 :]
    return grammar.build(lambda **speed: with_speed(_read(path), **speed), options)


def _read(path: str) -> Topology:
    source = "stdin" if path == "-" else printable(path)
    if path == "-":
        text = read_text(sys.stdin.buffer, source, MAX_BYTES)[0]
    else:
        with open(path, "rb") as file:
            text = read_text(file, source, MAX_BYTES)[0]
    if reading.MARK.search(text):
        return reading.read(text, source)
    if root := xml.parse(text, source):
        return nccl.read(root, source)
    if smi.has_table(text):
        return smi.read(text, source)
    raise ValueError(f"{source} {_what_it_is(text)}")


def _what_it_is(text: str) -> str:
    if not text.strip():
        return "is empty"
    if re.search(r"(?m)^[ \t]*ranks[ \t]*=", text):
        return f"lacks the line that Plait's topology files start with: {reading.FIRST_LINE}"
    if element := re.search(r"<([A-Za-z][A-Za-z0-9_:.-]{0,40})[\s/>]", text):
        return f"is not a topology: its first element is <{element[1]}>, and NCCL's is <system>"
    return (
        f"is not a topology: it has neither the line `{reading.FIRST_LINE}`, nor NCCL's <system> "
        "element, nor the heading GPU0 GPU1 ... and the rows of `nvidia-smi topo -m`"
    )
