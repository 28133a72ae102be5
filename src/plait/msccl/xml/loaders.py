"""The three loaders, and what each of them refuses."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from plait._util.units import bytes_text
from plait.language.places import INPUT, OUTPUT
from plait.msccl.lowering import Room
from plait.msccl.xml.document import COLLECTIVES, KINDS, Document, Gpu, ReduceRun, ThreadBlock
from plait.msccl.xml.selection import window_end

_CNT = 71
_PEERS = 32
_CHILDREN = 1024
_ELEMENTS = 4096  # For each rank.
_STRING = 255
_OFFSET = 32767  # Every loader keeps it in 16 signed bits,
_DEPID = 127  # and this in 8.
_SCRATCH_BYTES = 64 << 30  # Most of a large GPU's memory.
_FUSED = frozenset(("rcs", "rrc", "rrs", "rrcs"))
_COMMON = ("allreduce", "allgather", "alltoall", "reduce", "broadcast")
_FIRST = (*_COMMON, "reduce_scatter", "custom")
_LATER = (*_COMMON, "reducescatter", "gather", "scatter", "send", "recv", "alltoallv")


class Loader(NamedTuple):
    title: str
    room: Room
    collectives: tuple[str, ...]
    is_original: bool = False  # It states one mode, and allocates scratch as it starts.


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
    return [*parser_refusals(document, loader), *unchecked_limits(document)] + (
        _scratch_refusal(document) if loader.is_original else []
    )


def parser_refusals(document: Document, loader: Loader) -> list[str]:
    """The rules that the loader checks itself. It never runs a file that breaks one."""
    return _first_of_each(_breaches(document, loader))


def unchecked_limits(document: Document) -> list[str]:
    """The rules that no loader checks. Each runs a file that breaks one, wrongly."""
    return _first_of_each(_unchecked_breaches(document))


def _first_of_each(breaches: Iterator[tuple[str, str]]) -> list[str]:
    first: dict[str, str] = {}
    for rule, problem in breaches:
        first.setdefault(rule, problem)
    return list(first.values())


def _scratch_refusal(document: Document) -> list[str]:
    """MSCCL allocates scratch for a call of maxBytes as the communicator starts."""
    chunks = max((gpu.s_chunks for gpu in document.gpus), default=0)
    nbytes = window_end(document) * chunks // document.nchunksperloop
    if nbytes <= _SCRATCH_BYTES:
        return []
    return [
        f"the limit on scratch is {bytes_text(_SCRATCH_BYTES)}, but it would allocate "
        f"{bytes_text(nbytes)} for a call of maxBytes"
    ]


def _channels(document: Document) -> int:
    return max((block.chan + 1 for gpu in document.gpus for block in gpu.blocks), default=0)


def _unchecked_breaches(document: Document) -> Iterator[tuple[str, str]]:
    channels = _channels(document)
    if document.nchannels is not None and document.nchannels < channels:
        yield "nchannels", f"nchannels is {document.nchannels}, but chan goes up to {channels - 1}"
    for gpu in document.gpus:
        for block in (block for block in gpu.blocks if block.rows):
            where = f"a step in thread block {block.id} of rank {gpu.id}"
            _, _, _, sources, _, targets, _, depids, *_ = zip(*block.rows, strict=True)
            yield from _limit("an offset", where, max(*sources, *targets), _OFFSET)
            yield from _limit("depid", where, max(depids), _DEPID)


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
    whole, channels = "this schedule", max(_channels(document), document.nchannels or 0)
    yield from _limit("channels", whole, channels, loader.room.channels)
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
    if not loader.is_original or document.coll not in loader.collectives:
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
    _, types, _, _, _, _, counts, *_ = zip(*block.rows, strict=True)
    yield from _limit("cnt", f"a step in {where}", max(counts), loader.room.chunks)
    if not loader.room.fused_steps and (fused := _FUSED.intersection(types)):
        yield "fused", f"it takes no fused steps, but {where} has {', '.join(sorted(fused))}"
    if "nop" not in types:
        return
    waits, run = False, ReduceRun(in_place=False)
    for row in block.rows:
        # A loader lets a step that it merges pass, and drops the wait.
        if waits and row.type != "nop" and row.depid < 0 and not run.merges(row):
            yield "nop", f"step {row.s} of {where} follows a nop, but has no dependency of its own"
        waits = row.type == "nop" and (waits or row.depid >= 0)
        run.add(row)
