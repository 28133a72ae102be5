"""References to chunks, whose methods write a program in Plait's own language."""

from __future__ import annotations

import operator
import os
from collections.abc import Hashable
from typing import TYPE_CHECKING, NoReturn

from plait import language
from plait.errors import VerificationError
from plait.language.places import INPUT, OUTPUT, SCRATCH, Place
from plait.language.program import ANY, Operation
from plait.msccl.language._compat import frame_at
from plait.msccl.language.collectives import ReduceScatter
from plait.msccl.language.contents import Buffer, Chunk, Content

if TYPE_CHECKING:
    from plait.msccl.language.program import MSCCLProgram

_CALLERS: dict[Hashable, language.places.Buffer] = {Buffer.input: INPUT, Buffer.output: OUTPUT}

# Named buffers lie this far apart in the program's one scratch. Lowering closes the gaps.
_MAX_SCRATCH = 1 << 24

_FOLDER = os.path.dirname(__file__)
_origins: dict[tuple[str, int], str] = {}


def origin(skipped: int = 0) -> str:
    """The line of the author's code that is running, which is `skipped` frames up or further."""
    frame = frame_at(skipped + 1)
    while frame.f_code.co_filename.startswith(_FOLDER) and frame.f_back:
        frame = frame.f_back
    place = frame.f_code.co_filename, frame.f_lineno
    return _origins.get(place) or _origins.setdefault(place, "{}:{}".format(*place))


def refuse(problem: str, fault: str = "malformed") -> NoReturn:
    raise VerificationError(f"{origin()}: {problem}", fault)


def _title(buffer: Hashable) -> str:
    return f"Buffer.{buffer.name}" if isinstance(buffer, Buffer) else f"scratch buffer {buffer!r}"


class Ref:
    """`size` adjacent places on a rank. Using it reads what the program has last written there."""

    __slots__ = ("_chunk", "_slots", "buffer", "index", "prog", "rank", "size")

    def __init__(
        self, rank: int, buffer: Hashable, index: int, size: int, prog: MSCCLProgram
    ) -> None:
        if type(rank) is not int or type(index) is not int or type(size) is not int:
            rank, index, size = map(_whole, ("rank", "index", "size"), (rank, index, size))
        if not 0 <= rank < prog.num_ranks:
            refuse(f"rank {rank} is not among ranks 0 to {prog.num_ranks - 1}")
        if index < 0 or size < 1:
            refuse(f"there are no chunks at index {index} with size {size}")
        buffer, index = prog.collective.get_buffer_index(rank, buffer, index)
        self.rank, self.buffer, self.index, self.size, self.prog = rank, buffer, index, size, prog
        slots = self._slots = prog.buffers[rank].setdefault(buffer, [])
        if (own := _CALLERS.get(buffer)) is not None:
            place, length = Place(own, index), len(slots)
        else:
            number = prog.scratch_number(buffer)
            place, length = Place(SCRATCH, number * _MAX_SCRATCH + index), _MAX_SCRATCH
        if index + size > length:
            refuse(f"{self._name(size - 1)} does not exist: that buffer has room for {length}")
        self._chunk = language.Chunk(prog.traced, rank, place)

    def copy(
        self,
        dst: int,
        buffer: Hashable = None,
        index: int = -1,
        sendtb: int = ANY,
        recvtb: int = ANY,
        ch: int = ANY,
    ) -> Ref | None:
        """Copy to rank `dst`, and return the copy. A copy onto itself does nothing and gives None.

        Without `buffer` and `index` it goes to the same place, and without `index` to the end of a
        scratch buffer.
        """
        prog = self.prog
        if index == -1 and (buffer is None or buffer in _CALLERS):
            buffer, index = buffer or self.buffer, self.index
        elif index == -1:
            start = Ref(dst, buffer, 0, 1, prog)
            index = len(start._slots)
        elif _whole("index", index) >= 0 and not isinstance(prog.collective, ReduceScatter):
            # In MSCCLang, the input of an in-place all-gather is the sender's on every rank.
            buffer, index = prog.collective.get_buffer_index(self.rank, buffer, index)
        target = Ref(dst, buffer, index, self.size, prog)
        slots, index = target._slots, target.index
        if slots is self._slots and index == self.index:
            return None
        contents = self._contents()
        self._record((self._chunk,), target, sendtb, recvtb, ch)
        if len(slots) < index:
            slots += [None] * (index - len(slots))
        slots[index : index + self.size] = contents
        return target

    def reduce(
        self, other_chunkref: Ref, sendtb: int = ANY, recvtb: int = ANY, ch: int = ANY
    ) -> Ref:
        """Add the other chunks into these, and return these."""
        self._check_partner(other_chunkref, "reduce")
        if other_chunkref.size != self.size:
            refuse(f"cannot reduce {other_chunkref.size} chunks into {self.size}")
        own, theirs = self._contents(), other_chunkref._contents()
        other_chunkref._record((self._chunk, other_chunkref._chunk), self, sendtb, recvtb, ch)
        for offset, content in enumerate(own):
            self._slots[self.index + offset] = content.reduce(self.rank, theirs[offset])
        return self

    def split(self, num: int) -> list[Ref]:
        if _whole("num", num) < 1 or self.size % num:
            refuse(f"cannot split {self.size} chunks into {num} equal parts")
        size = self.size // num
        starts = range(self.index, self.index + self.size, size)
        return [Ref(self.rank, self.buffer, start, size, self.prog) for start in starts]

    def group(self, other: Ref) -> Ref:
        """The range that covers both, and whatever lies between."""
        self._check_partner(other, "group")
        if (other.rank, other.buffer) != (self.rank, self.buffer):
            refuse(f"cannot group {self._name()} with {other._name()}: they are in two buffers")
        start = min(self.index, other.index)
        end = max(self.index + self.size, other.index + other.size)
        return Ref(self.rank, self.buffer, start, end - start, self.prog)

    def get_origin_rank(self, index: int = 0) -> int:
        return self._plain(index).origin_rank

    def get_origin_index(self, index: int = 0) -> int:
        return self._plain(index).origin_index

    def get_dst_rank(self, index: int = 0) -> int:
        return self._plain(index).dst_rank

    def get_dst_index(self, index: int = 0) -> int:
        return self._plain(index).dst_index

    def print_chunk_info(self, index: int = 0) -> None:
        print(self._content(index))

    def is_written(self) -> bool:
        """Whether the first place holds a chunk. One past the end of its buffer is an error."""
        if self.index >= len(self._slots):
            self._content(0)  # No copy has reached this far into the scratch buffer.
        return self._slots[self.index] is not None

    def _record(
        self, sources: tuple[language.Chunk, ...], target: Ref, sendtb: int, recvtb: int, ch: int
    ) -> None:
        """`self` is the source that may be on another rank."""
        prog = self.prog
        if self.rank != target.rank and not prog.topo.link(self.rank, target.rank):
            refuse(
                f"{prog.topo.name} has no link from rank {self.rank} to rank {target.rank}", "link"
            )
        if self._slots is target._slots and 0 < abs(self.index - target.index) < self.size:
            refuse("its source and its target partly overlap", "race")
        if not sendtb == recvtb == ch == ANY:
            sendtb, recvtb, ch = map(_whole, ("sendtb", "recvtb", "ch"), (sendtb, recvtb, ch))
            if min(sendtb, recvtb, ch) < ANY:
                refuse("a thread block or a channel is a number from 0, or -1 for any")
            if not prog.is_manual:
                sendtb = recvtb = ANY
        operation = Operation(sources, target._chunk, ch, self.size, sendtb, recvtb, origin(2))
        prog.traced.operations.append(operation)

    def _contents(self) -> list[Content]:
        if self.size == 1:
            return [self._content(0)]
        return list(map(self._content, range(self.size)))

    def _content(self, offset: int) -> Content:
        index = self.index + offset
        content = self._slots[index] if 0 <= index < len(self._slots) else None
        if content is None:
            refuse(f"{self._name(offset)} is read before anything is written there", "unwritten")
        return content

    def _plain(self, offset: int) -> Chunk:
        if not isinstance(content := self._content(offset), Chunk):
            refuse(f"{self._name(offset)} holds a sum, which has no one origin or destination")
        return content

    def _check_partner(self, other: object, method: str) -> None:
        if other is None:
            refuse(
                f"{method} got None, which chunk() gives for a place that holds nothing",
                "unwritten",
            )
        if not isinstance(other, Ref) or other.prog is not self.prog:
            refuse(f"{method} takes a chunk of this program, not {other!r}")

    def _name(self, offset: int = 0) -> str:
        return f"chunk {self.index + offset} of rank {self.rank}'s {_title(self.buffer)}"

    def _key(self) -> tuple[object, ...]:
        return self.rank, self.buffer, self.index, self.size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"Ref(rank={self.rank}, {_title(self.buffer)}, index={self.index}, size={self.size})"


def _whole(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        refuse(f"{name} must be a whole number, not {value!r}")
