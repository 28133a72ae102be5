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

    def at(self, line: int) -> str:
        return f"{self.source}:{line}"


def merges(earlier: Row, later: Row) -> bool:
    """Whether a loader makes one reduction of two adjacent steps."""
    return (
        earlier.type == later.type == "re"
        and (earlier.srcbuf, *earlier[4:6]) == (later.srcbuf, *later[4:6])
        and not earlier.hasdep
        and later.depid < 0
    )
