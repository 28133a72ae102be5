"""The elements of NCCL's topology XML, each with its line."""

from typing import NamedTuple

from plait.formats.markup import Markup, RootClosed, find_root

MAX_ELEMENTS = 100_000
MAX_DEPTH = 64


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


def parse(text: str, source: str) -> Element | None:
    """The <system> element, if there is one."""
    if (root := find_root(text, source, "system")) is None:
        return None
    markup = Markup(text, root, source, "system")
    path, count = [Element("", {}, 0, [])], 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal count
        count, line = count + 1, markup.line
        if count > MAX_ELEMENTS or len(path) > MAX_DEPTH:
            limits = f"{MAX_ELEMENTS:,} elements, nested {MAX_DEPTH} deep"
            raise ValueError(f"{source}:{line}: this is past the limit of {limits}")
        element = Element(tag.lower(), {k.lower(): v for k, v in attributes.items()}, line, [])
        path[-1].children.append(element)
        path.append(element)

    def end(tag: str) -> None:
        path.pop()
        if len(path) == 1:
            raise RootClosed

    markup.parse(start, end)
    return path[0].children[0]
