"""From a file's bytes to a document. Whatever cannot be read is a ValueError with its line."""

import re
from collections.abc import Collection, Iterator
from operator import itemgetter
from typing import BinaryIO, NoReturn

from plait._util.text import printable
from plait.formats.markup import COMMENT, Markup, RootClosed, find_root
from plait.formats.text import read_text
from plait.msccl.xml.document import (
    BUFFERS,
    COLLECTIVES,
    KINDS,
    PROTOCOLS,
    Document,
    Gpu,
    Row,
    ThreadBlock,
)

# A ring all-reduce of 1,024 ranks, the most that any loader takes, is just within these.
MAX_BYTES = 256 << 20
MAX_RANKS = 4096
MAX_CHUNKS = 1 << 22  # That all steps move together, and likewise that all ranks' buffers hold.
MAX_IN_BUFFER = 1 << 16  # Twice what MSCCL can address.

_PATH = ("algo", "gpu", "tb", "step")
_LETTERS = tuple(BUFFERS)
# A loader's strtol takes a leading 0 for octal, which matters from 8 on, and stops at a _.
_MISREAD_NUMBER = re.compile(r'="(0+(?:[89]|[1-9]\d+)|\d+_[\d_]+)"')
_NUMBERS = frozenset(
    (*Row._fields[1:-1], *ThreadBlock._fields[:4], *Gpu._fields[:4], "nchunksperloop", "ngpus")
)
_ROW_TEXTS = itemgetter(*Row._fields[:-1])


def parse(file: BinaryIO, source: str) -> Document:
    text, encoding = read_text(file, source, MAX_BYTES)
    if (root := find_root(text, source, "algo", followed_by=r"\s+[\w:.-]+\s*=")) is None:
        found = re.search(r"<([A-Za-z][\w:.-]{0,40})", text)
        hint = f"its first element is <{found[1]}>" if found else "it has no XML elements"
        problem = f"has no <algo> element with attributes: {hint}" if text.strip() else "is empty"
        raise ValueError(f"{source} {problem}")
    markup = Markup(text, root, source, "algo")
    document = _Parser(source, markup).run()
    document.oddities += _oddities(encoding, text[:root], markup.body)
    if misread := next(_misread_numbers(markup.body), None):
        document.misreadings["number"] = f"a loader reads {misread} as another number"
    return document


def _misread_numbers(text: str) -> Iterator[str]:
    for found in _MISREAD_NUMBER.finditer(text):
        *_, name = "", *text[max(found.start() - 20, 0) : found.start()].split()
        if name in _NUMBERS:
            yield name + found[0]


def _oddities(encoding: str, before: str, text: str) -> Iterator[str]:
    if encoding != "utf-8":
        yield "a byte-order mark" if encoding == "utf-8-sig" else f"the encoding {encoding.upper()}"
    if before := COMMENT.sub("", before).strip():
        yield "an XML declaration" if before.startswith("<?xml") else "text before <algo>"
    if "'" in text and re.search(r"<\w+\s+\w+\s*=\s*'", text):
        yield "single quotes"
    if "\t" in text:
        yield "tabs"


class _Parser:
    def __init__(self, source: str, markup: Markup) -> None:
        self._source, self._markup = source, markup
        self._depth = self._chunks = 0
        self._ignored = 0  # The depth within an element that means nothing to a loader.
        self._other_case = False
        self._reads_root = False  # A loader refuses an <algo> with words in another case.
        self._element = ""
        self._attributes: dict[str, str] = {}

    def run(self) -> Document:
        self._markup.parse(self._open, self._close)
        self._document.oddities += ["words in another letter case"] * self._other_case
        return self._document

    def _open(self, tag: str, attributes: dict[str, str]) -> None:
        element = self._element = tag.lower()
        if not self._ignored and element not in _PATH and "srcbuf" in attributes:
            self._fail(f"<{tag[:40]}> has the attributes of a <step>, but would be ignored")
        if self._ignored or element not in _PATH:
            self._ignored += 1
            return
        if _PATH.index(element) != self._depth:
            self._fail(
                f"a <{element}> belongs directly inside a <{_PATH[_PATH.index(element) - 1]}>"
            )
        self._depth += 1
        self._other_case |= tag != element
        if tag != element and self._reads_root:
            problem = f"a loader skips the <{tag}> on line {self._markup.line} for its letter case"
            self._document.misreadings.setdefault("case", problem)
        self._attributes = attributes
        if element == "step":
            self._add_row()
        elif element == "tb":
            id, send, recv, chan = map(self._number, ThreadBlock._fields[:4])
            self._rows: list[Row] = []
            block = ThreadBlock(id, send, recv, chan, self._markup.line, self._rows)
            self._document.gpus[-1].blocks.append(block)
        elif element == "gpu":
            id, inputs, outputs, scratch = map(self._number, Gpu._fields[:4])
            self._check_size("a buffer's size", max(inputs, outputs))
            if scratch > MAX_CHUNKS:
                self._fail(f"s_chunks is {scratch:,}, and the limit is {MAX_CHUNKS:,} chunks")
            self._document.gpus.append(Gpu(id, inputs, outputs, scratch, self._markup.line, []))
        else:
            self._add_root()
            self._reads_root = not self._other_case

    def _close(self, tag: str) -> None:
        if self._ignored:
            self._ignored -= 1
            return
        self._depth -= 1
        if not self._depth:
            raise RootClosed

    def _add_root(self) -> None:
        optional = ("nchannels", "outofplace", "minBytes", "maxBytes", "nthreads")
        given = {name: self._number(name) for name in optional if self._find(name) is not None}
        name = self._find("name")
        self._document = document = Document(
            name=name and printable(name),
            proto=None if self._find("proto") is None else self._word("proto", PROTOCOLS),
            nchannels=given.get("nchannels"),
            nchunksperloop=self._number("nchunksperloop"),
            ngpus=self._number("ngpus"),
            coll=self._word("coll", COLLECTIVES),
            inplace=self._number("inplace"),
            outofplace=given.get("outofplace"),
            minBytes=given.get("minBytes"),
            maxBytes=given.get("maxBytes"),
            nthreads=given.get("nthreads"),
            source=self._source,
            line=self._markup.line,
        )
        if document.ngpus > MAX_RANKS:
            self._fail(f"ngpus is {document.ngpus:,}, and the limit is {MAX_RANKS:,} ranks")
        self._check_size("nchunksperloop", document.nchunksperloop)

    def _check_size(self, what: str, chunks: int) -> None:
        most = min(MAX_IN_BUFFER, MAX_CHUNKS // max(self._document.ngpus, 1))
        if chunks > most:
            self._fail(f"{what} is {chunks:,}, and for so many ranks the limit is {most:,} chunks")

    def _add_row(self) -> None:
        number, word = self._number, self._word
        row = self._plain_row() or Row(
            number("s"),
            word("type", KINDS),
            word("srcbuf", _LETTERS),
            number("srcoff"),
            word("dstbuf", _LETTERS),
            number("dstoff"),
            number("cnt"),
            number("depid"),
            number("deps"),
            number("hasdep"),
            self._markup.line,
        )
        self._chunks += max(row.cnt, 0) * (row.type != "nop")
        if self._chunks > MAX_CHUNKS:
            self._fail(f"the steps so far move more than the limit of {MAX_CHUNKS:,} chunks")
        self._rows.append(row)

    def _plain_row(self) -> Row | None:
        """The quick way, for a step as tools write it."""
        try:
            s, type, srcbuf, srcoff, dstbuf, *rest = _ROW_TEXTS(self._attributes)
            if type in KINDS and srcbuf in _LETTERS and dstbuf in _LETTERS:
                dstoff, cnt, depid, deps, hasdep = map(int, rest)
                return Row(
                    int(s),
                    type,
                    srcbuf,
                    int(srcoff),
                    dstbuf,
                    dstoff,
                    cnt,
                    depid,
                    deps,
                    hasdep,
                    self._markup.line,
                )
        except (KeyError, ValueError):
            pass
        return None

    def _find(self, name: str) -> str | None:
        if name in self._attributes:
            return self._attributes[name]
        found = [value for key, value in self._attributes.items() if key.lower() == name.lower()]
        self._other_case |= bool(found)
        return found[0] if found else None

    def _text(self, name: str) -> str:
        if (text := self._find(name)) is None:
            self._fail(f"this <{self._element}> lacks the attribute {name}")
        return text

    def _number(self, name: str) -> int:
        text = self._text(name)
        try:
            return int(text)
        except ValueError:
            self._fail(f"{name} must be a whole number, not {text[:40]!r}")

    def _word(self, name: str, words: Collection[str]) -> str:
        text = self._text(name)
        if text in words:
            return text
        self._other_case = True
        for word in words:
            if word.lower() == text.strip().lower():
                return word
        hint = '. A collective of your own is "custom"' if name == "coll" else ""
        self._fail(f"{name} must be one of {', '.join(words)}, not {text[:40]!r}{hint}")

    def _fail(self, problem: str) -> NoReturn:
        raise ValueError(f"{self._source}:{self._markup.line}: {problem}")
