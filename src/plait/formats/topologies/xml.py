"""The elements of NCCL's topology XML, each with its line."""

import re
from contextlib import suppress
from itertools import islice
from typing import NamedTuple
from xml.parsers import expat

from plait.formats.topologies.text import line_at

MOST_ELEMENTS = 100_000
MOST_DEPTH = 64

# The parser starts at the root. So it never sees log lines, nor the declaration of an entity.
_ROOT_OR_SKIPPED = re.compile(
    r"<!--.*?(?:-->|\Z)|<!DOCTYPE[^\[>]*(?:\[.*?(?:\]\s*>|\Z))?|(<system)(?=[\s/>])",
    re.DOTALL | re.IGNORECASE,
)
_CUT_SHORT = "the file ends before </system>, so it may have been cut short"
_CAUSES = {
    expat.errors.XML_ERROR_UNDEFINED_ENTITY: "an entity is used, and entities are never expanded",
    expat.errors.XML_ERROR_NO_ELEMENTS: _CUT_SHORT,
    expat.errors.XML_ERROR_UNCLOSED_TOKEN: _CUT_SHORT,
}


class Element(NamedTuple):
    """The tag and the attributes' names are in lower case."""

    tag: str
    attributes: dict[str, str]
    line: int
    children: list["Element"]

    def get(self, name: str) -> str:
        return self.attributes.get(name, "").strip()

    def all(self, *tags: str) -> list["Element"]:
        return [child for child in self.children if child.tag in tags]


class _End(Exception):
    """The root has closed. What follows may be a log again."""


def parse(text: str, source: str) -> Element | None:
    """The <system> element, if there is one."""
    starts = [m.start() for m in islice(filter(lambda m: m[1], _ROOT_OR_SKIPPED.finditer(text)), 2)]
    if not starts:
        return None
    if len(starts) > 1:
        line = line_at(text, starts[1])
        raise ValueError(f"{source}:{line}: a second <system> starts here, but a file holds one")
    before, parser = line_at(text, starts[0]) - 1, expat.ParserCreate()
    path, count = [Element("", {}, 0, [])], 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal count
        count, line = count + 1, before + parser.CurrentLineNumber
        if count > MOST_ELEMENTS or len(path) > MOST_DEPTH:
            limits = f"{MOST_ELEMENTS:,} elements, nested {MOST_DEPTH} deep"
            raise ValueError(f"{source}:{line}: this is past the limit of {limits}")
        element = Element(tag.lower(), {k.lower(): v for k, v in attributes.items()}, line, [])
        path[-1].children.append(element)
        path.append(element)

    def end(tag: str) -> None:
        path.pop()
        if len(path) == 1:
            raise _End

    parser.StartElementHandler, parser.EndElementHandler = start, end
    try:
        with suppress(_End):
            parser.Parse(text[starts[0] :], True)
    except expat.ExpatError as error:
        cause = expat.errors.messages[error.code]
        cause = _CAUSES.get(cause, f"bad XML at column {error.offset + 1}: {cause}")
        raise ValueError(f"{source}:{before + error.lineno}: {cause}") from None
    return path[0].children[0]
