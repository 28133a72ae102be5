"""XML as people save it: the root may stand among log lines, and nothing around it is parsed."""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from xml.parsers import expat

from plait.formats.text import line_at

COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)

_SKIPPED = rf"{COMMENT.pattern}|<!DOCTYPE[^\[>]*(?:\[.*?(?:\]\s*>|\Z))?"
_CURLY = "\u201c\u201d\u2018\u2019"


class RootClosed(Exception):
    """For the handler of an element's end to raise."""


def find_root(text: str, source: str, tag: str, followed_by: str = r"[\s/>]") -> int | None:
    found = re.finditer(rf"{_SKIPPED}|(<{tag})(?={followed_by})", text, re.DOTALL | re.IGNORECASE)
    starts = [match.start() for match in islice(filter(lambda match: match[1], found), 2)]
    if starts[1:]:
        line = line_at(text, starts[1])
        raise ValueError(f"{source}:{line}: a second <{tag}> starts here, but a file holds one")
    return starts[0] if starts else None


class Markup:
    """A parser that starts at the root, and so never sees the declaration of an entity."""

    def __init__(self, text: str, root: int, source: str, tag: str) -> None:
        self._source, self._tag, self._lines_before = source, tag, line_at(text, root) - 1
        # XML forbids "--" in a comment, but a command line is what people most often put there.
        self.body = COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text[root:])
        self._expat = expat.ParserCreate()

    @property
    def line(self) -> int:
        return self._lines_before + self._expat.CurrentLineNumber

    def parse(
        self, start: Callable[[str, dict[str, str]], None], end: Callable[[str], None]
    ) -> None:
        self._expat.StartElementHandler, self._expat.EndElementHandler = start, end
        try:
            with suppress(RootClosed):
                self._expat.Parse(self.body, True)
        except expat.ExpatError as error:
            line = self._lines_before + error.lineno
            raise ValueError(f"{self._source}:{line}: {self._cause(error)}") from None

    def _cause(self, error: expat.ExpatError) -> str:
        cause = expat.errors.messages[error.code]
        if cause == expat.errors.XML_ERROR_UNDEFINED_ENTITY:
            return "an entity is used, and entities are never expanded"
        if cause in (expat.errors.XML_ERROR_NO_ELEMENTS, expat.errors.XML_ERROR_UNCLOSED_TOKEN):
            return f"the file ends before </{self._tag}>, so it may have been cut short"
        row = self.body.split("\n", error.lineno)[error.lineno - 1]
        near = row[max(error.offset - 20, 0) : error.offset + 20].strip()
        hints = ". Quotes must be straight" if any(quote in near for quote in _CURLY) else ""
        hints += ". Write & as &amp;" if "&" in near else ""
        return f"bad XML near {near!r}: {cause}{hints}"
