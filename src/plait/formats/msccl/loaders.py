"""The three loaders, and what each of them refuses."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from plait.compiler.loaders import Room, blocking_step
from plait.formats.msccl.document import COLLECTIVES, KINDS, Document, Gpu, ThreadBlock, merges
from plait.language.places import INPUT, OUTPUT
from plait.language.schedule import Schedule

MOST_MERGED = 16  # Adjacent `re` steps that a loader may make one reduction of.

_CNT = 71
_PEERS = 32
_CHILDREN = 1024
_ELEMENTS = 4096  # For each rank.
_STRING = 255
_FUSED = frozenset(("rcs", "rrc", "rrs", "rrcs"))
_COMMON = ("allreduce", "allgather", "alltoall", "reduce", "broadcast")
_FIRST = (*_COMMON, "reduce_scatter", "custom")
_LATER = (*_COMMON, "reducescatter", "gather", "scatter", "send", "recv", "alltoallv")


class Loader(NamedTuple):
    title: str
    room: Room
    collectives: tuple[str, ...]
    is_original: bool = False  # It states one mode, and keeps small integers.


LOADERS = {
    "msccl": Loader("MSCCL", Room(256, 216, 32, _PEERS, _CNT, True), _FIRST, is_original=True),
    "azure": Loader("Azure's MSCCL", Room(64, 1024, 32, _PEERS, _CNT, True), _LATER),
    "rccl": Loader("RCCL", Room(64, 64, 128, _PEERS, _CNT, False), _LATER),
}


def find_loader(dialect: str) -> Loader:
    if dialect.lower() not in LOADERS:
        raise ValueError(f"unknown dialect {dialect!r}: choose from {', '.join(LOADERS)}")
    return LOADERS[dialect.lower()]


def refusals(document: Document, loader: Loader) -> list[str]:
    """One for each rule that the document breaks, at the first place where it does."""
    first: dict[str, str] = {}
    for rule, problem in _breaches(document, loader):
        first.setdefault(rule, problem)
    return list(first.values())


def _limit(what: str, where: str, value: int, most: int) -> Iterator[tuple[str, str]]:
    if value > most:
        yield what, f"the limit on {what} is {most}, but {where} has {value}"


def _breaches(document: Document, loader: Loader) -> Iterator[tuple[str, str]]:
    needed = ("name",) if loader.is_original else ("outofplace", "minBytes", "maxBytes")
    if missing := [a for a in ("proto", "nchannels", *needed) if getattr(document, a) is None]:
        yield "attributes", f"<algo> lacks {', '.join(missing)}"
    if document.coll not in loader.collectives:
        yield "coll", f'it has no coll="{document.coll}"'
    if not loader.is_original and document.inplace == document.outofplace == 0:
        yield "modes", "inplace and outofplace are both 0, so no call would use it"
    if loader.is_original and (document.nthreads or 0) % 32:
        yield "nthreads", "nthreads must be a multiple of 32"
    channels = max((block.chan + 1 for gpu in document.gpus for block in gpu.blocks), default=0)
    if document.nchannels is not None and document.nchannels < channels:
        yield "nchannels", f"nchannels is {document.nchannels}, but chan goes up to {channels - 1}"
    whole = "this schedule"
    yield from _limit(
        "channels", whole, max(channels, document.nchannels or 0), loader.room.channels
    )
    yield from _limit("ranks", whole, document.ngpus, _CHILDREN)
    yield from _limit("characters in a name", whole, len(document.name or ""), _STRING)
    for gpu in document.gpus:
        yield from _rank_breaches(document, gpu, loader)
        for block in gpu.blocks:
            yield from _block_breaches(block, f"thread block {block.id} of rank {gpu.id}", loader)


def _rank_breaches(document: Document, gpu: Gpu, loader: Loader) -> Iterator[tuple[str, str]]:
    where = f"rank {gpu.id}"
    yield from _limit("thread blocks", where, len(gpu.blocks), loader.room.lanes)
    elements = 1 + len(document.gpus) + sum(1 + len(block.rows) for block in gpu.blocks)
    yield from _limit("XML elements kept for a rank", where, elements, _ELEMENTS)
    for way, verb in (("send", "sending"), ("recv", "receiving")):
        used = Counter(block.chan for block in gpu.blocks if getattr(block, way) >= 0)
        most = max(used.values(), default=0)
        yield from _limit(f"{verb} thread blocks on a channel", where, most, loader.room.peers)
    declared = dict(zip("ios", gpu[1:4], strict=True))
    for row in (row for block in gpu.blocks for row in block.rows if row.type != "rrc"):
        reads, writes = KINDS[row.type].reads_src, KINDS[row.type].writes_dst
        if (reads and row.srcoff >= declared[row.srcbuf]) or (
            writes and row.dstoff >= declared[row.dstbuf]
        ):
            yield (
                "bounds",
                f"the step on line {row.line} lies beyond the sizes that {where} declares",
            )
    if not loader.is_original:
        return
    kind, whole = COLLECTIVES[document.coll], document.nchunksperloop
    blocks = (
        [1, 1] if not kind else [len(kind(document.ngpus).blocks(0, b)) for b in (INPUT, OUTPUT)]
    )
    for name, size, share in zip(("i_chunks", "o_chunks"), gpu[1:3], blocks, strict=True):
        if size and size * max(blocks) != whole * share:
            yield "sizes", f"{name} of {where} is {size}, which contradicts nchunksperloop"


def _block_breaches(block: ThreadBlock, where: str, loader: Loader) -> Iterator[tuple[str, str]]:
    if not block.rows:
        return
    yield from _limit("steps in a thread block", where, len(block.rows), loader.room.steps)
    _, types, _, sources, _, targets, counts, depids, *_ = zip(*block.rows, strict=True)
    yield from _limit("cnt", f"a step in {where}", max(counts), loader.room.chunks)
    if loader.is_original:
        yield from _limit("an offset", f"a step in {where}", max(*sources, *targets), 32767)
        yield from _limit("depid", f"a step in {where}", max(depids), 127)
    if not loader.room.fused_steps and (fused := _FUSED.intersection(types)):
        yield "fused", f"it takes no fused steps, but {where} has {', '.join(sorted(fused))}"
    if "nop" not in types:
        return
    waits = False
    for earlier, row in pairwise(block.rows):
        waits = earlier.type == "nop" and (waits or earlier.depid >= 0)
        if waits and row.type != "nop" and row.depid < 0:
            yield "nop", f"step {row.s} of {where} follows a nop, but has no dependency of its own"


def hazards(document: Document, schedule: Schedule) -> Iterator[str]:
    """What a loader takes, but may run otherwise than the file says."""
    if error := blocking_step(schedule):
        yield (
            "for long arrays a loader sends a step's chunks one by one, and thread block "
            f"{error.lane} of rank {error.rank} may then block for ever on a full connection"
        )
    for gpu in document.gpus:
        for block in gpu.blocks:
            run = 1
            for earlier, row in pairwise(block.rows):
                run = run + 1 if row.type == "re" and merges(earlier, row) else 1
                if run > MOST_MERGED or (run > 1 and row.cnt != earlier.cnt):
                    yield (
                        f"a loader may merge the step on line {row.line} into the re steps "
                        f"before it, which is right only for up to {MOST_MERGED} of equal cnt"
                    )
                    return
