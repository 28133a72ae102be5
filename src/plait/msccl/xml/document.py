"""What a file says, in the format's own words and before any of it is believed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from plait.language.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Collective,
    Gather,
    Reduce,
    ReduceScatter,
    Scatter,
)

BUFFERS = "ios"  # In the order of `Buffer`.
PROTOCOLS = ("Simple", "LL", "LL128")
MAX_MERGED = 16  # Adjacent `re` steps that a loader has room to make one reduction of.

# By the value of `coll`. None stands for one whose contract the file does not give.
COLLECTIVES: dict[str, type[Collective] | None] = {
    "allreduce": AllReduce,
    "allgather": AllGather,
    "reducescatter": ReduceScatter,
    "reduce_scatter": ReduceScatter,
    "alltoall": AllToAll,
    "reduce": Reduce,
    "broadcast": Broadcast,
    "gather": Gather,
    "scatter": Scatter,
    **dict.fromkeys(("custom", "send", "recv", "alltoallv")),
}


class Kind(NamedTuple):
    """What a type of step does. It reduces if it has two sources."""

    reads_dst: bool = False
    reads_src: bool = False
    receives: bool = False
    writes_dst: bool = False
    sends: bool = False


KINDS = {
    "s": Kind(reads_src=True, sends=True),
    "r": Kind(receives=True, writes_dst=True),
    "rcs": Kind(receives=True, writes_dst=True, sends=True),
    "rrc": Kind(reads_src=True, receives=True, writes_dst=True),
    "rrs": Kind(reads_src=True, receives=True, sends=True),
    "rrcs": Kind(reads_src=True, receives=True, writes_dst=True, sends=True),
    "cpy": Kind(reads_src=True, writes_dst=True),
    "re": Kind(reads_dst=True, reads_src=True, writes_dst=True),
    "nop": Kind(),
}


class Row(NamedTuple):
    """A `step` element."""

    s: int
    type: str
    srcbuf: str
    srcoff: int
    dstbuf: str
    dstoff: int
    cnt: int
    depid: int
    deps: int
    hasdep: int
    line: int = 0


class ThreadBlock(NamedTuple):
    id: int
    send: int
    recv: int
    chan: int
    line: int
    rows: list[Row]


class Gpu(NamedTuple):
    id: int
    i_chunks: int
    o_chunks: int
    s_chunks: int
    line: int
    blocks: list[ThreadBlock]


@dataclass
class Document:
    """The `algo` element. An attribute that some loader can do without may be None."""

    name: str | None
    proto: str | None
    nchannels: int | None
    nchunksperloop: int
    ngpus: int
    coll: str
    inplace: int
    outofplace: int | None
    minBytes: int | None
    maxBytes: int | None
    nthreads: int | None = None
    gpus: list[Gpu] = field(default_factory=list)
    source: str = ""
    line: int = 0
    oddities: list[str] = field(default_factory=list)  # XML that loaders may not read.
    # XML that they read to another meaning: the first case of each kind.
    misreadings: dict[str, str] = field(default_factory=dict)

    def at(self, line: int) -> str:
        return f"{self.source}:{line}"


class ReduceRun:
    """Follows a thread block's steps as a loader makes one reduction of adjacent `re` steps."""

    def __init__(self, in_place: bool) -> None:
        self._in_place = in_place
        self._last: Row | None = None  # A loader looks past nops.
        self._length = 0
        self._waits = False  # On a nop since the last step.

    def merges(self, row: Row) -> bool:
        """Whether it would join the reduction before it, if it came next."""
        last = self._last
        return (
            last is not None
            and last.type == row.type == "re"
            and (last.srcbuf, last.dstbuf, last.dstoff) == (row.srcbuf, row.dstbuf, row.dstoff)
            and not last.hasdep
            and row.depid < 0
        )

    def is_spoilt_by(self, row: Row) -> bool:
        """A merged reduction has one cnt, waits only at its start, and stores only at its end."""
        if not self._last or not self.merges(row):
            return False
        buffers = row.srcbuf, row.dstbuf
        one_array = row.srcbuf == row.dstbuf or (self._in_place and "s" not in buffers)
        reads_sum = one_array and row.srcoff == row.dstoff
        return self._length >= MAX_MERGED or row.cnt != self._last.cnt or self._waits or reads_sum

    def add(self, row: Row) -> None:
        if row.type == "nop":
            self._waits |= row.depid >= 0
        else:
            self._length = self._length + 1 if self.merges(row) else 1
            self._last, self._waits = row, False
