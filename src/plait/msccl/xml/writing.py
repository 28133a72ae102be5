"""From a schedule or a program to MSCCL-IR XML in one dialect."""

from dataclasses import replace
from html import escape

from plait._util.garbage import no_collection
from plait._util.text import printable
from plait.compiler.dataflow import program_of
from plait.compiler.verifier import verify
from plait.language.collectives import AllToAll, Collective
from plait.language.places import INPUT, OUTPUT, Place
from plait.language.program import Program
from plait.language.schedule import Lane, MscclAttributes, Schedule, Wire, scratch_chunks
from plait.language.tabulated import Tabulated
from plait.msccl.lowering import Options, blocking_step, lower_for_loaders, unfuse
from plait.msccl.xml.document import (
    BUFFERS,
    COLLECTIVES,
    KINDS,
    PROTOCOLS,
    Document,
    Gpu,
    ReduceRun,
    Row,
    ThreadBlock,
)
from plait.msccl.xml.hazards import call_hazards, is_right_out_of_place
from plait.msccl.xml.loaders import Loader, find_loader, refusals
from plait.msccl.xml.selection import (
    COUNTED_BY_BLOCK,
    DEFAULT_END,
    EMPTY_WINDOW,
    NO_END,
    has_empty_window,
    ignored_argument,
)

_TYPES: dict[tuple[bool, ...], str] = {kind: name for name, kind in KINDS.items()}
_UNUSED = Place(INPUT, -1)


class LimitError(ValueError):
    """A loader would refuse a schedule that is right, or run it wrongly."""


def to_xml(
    source: Schedule | Program,
    dialect: str = "msccl",
    *,
    in_place: bool | None = None,
    protocol: str | None = None,
    min_bytes: int | None = None,
    max_bytes: int | None = None,
    instances: int = 1,
    limits: bool = True,
) -> str:
    """A verified schedule as MSCCL-IR XML, in the dialect "msccl", "azure" or "rccl".

    The keywords set what the file tells its loader, and for a loaded schedule they default to what
    its file said. What the loader would refuse raises ValueError, unless `limits` is False.

    A loader does not look at a call's root. So no loader picks the file of a rooted collective,
    unless `min_bytes` or `max_bytes` asks for that.
    """
    if not isinstance(source, Schedule | Program):
        raise TypeError(f"expected a schedule, such as plait.compile returns, not {source!r}")
    if instances < 1:
        raise ValueError(f"a schedule needs at least one instance, not {instances}")
    loader = find_loader(dialect)
    own = source.terms if isinstance(source, Schedule) else None
    attributes = _restated(
        own or _usual_attributes(source.collective, loader), protocol, min_bytes, max_bytes
    )
    if in_place is not None:
        attributes = attributes._replace(in_place=in_place, out_of_place=not in_place)
    is_asked = (min_bytes, max_bytes) != (None, None)
    with no_collection():
        schedule = _lowered(source, attributes, loader, instances, limits)
        document = _document(schedule, loader)
        if not is_asked and ignored_argument(document.coll, document.ngpus):
            _set_window(document, *EMPTY_WINDOW)
        if limits and (problems := refusals(document, loader)):
            raise LimitError(f"{loader.title} would refuse {source.name}: {'; '.join(problems)}")
        if hazards := "; ".join(call_hazards(document, schedule, loader)):
            if limits:
                raise LimitError(f"{loader.title} would run {source.name} wrongly: {hazards}")
            if not is_asked:
                _set_window(document, *EMPTY_WINDOW)
        return _text(document)


def _lowered(
    source: Schedule | Program,
    attributes: MscclAttributes,
    loader: Loader,
    instances: int,
    limits: bool,
) -> Schedule:
    """A schedule keeps its own thread blocks wherever a loader can run those."""
    # MSCCL runs every all-to-all out of place, whatever its file says.
    runs_apart = loader.is_original and isinstance(source.collective, AllToAll)
    if (
        isinstance(source, Schedule)
        and instances == 1
        and _holds_on(source, attributes)
        and (not runs_apart or is_right_out_of_place(source))
        and not blocking_step(source)
    ):
        schedule = source if attributes == source.terms else replace(source, terms=attributes)
    else:
        program = program_of(source, joins=True) if isinstance(source, Schedule) else source
        attributes = attributes._replace(out_of_place=attributes.out_of_place or runs_apart)
        room = loader.room if limits else None
        options = Options(attributes, room, instances, fuses=program.fuses)
        schedule = lower_for_loaders(program, options)
    if not loader.room.fused_steps:
        schedule = unfuse(schedule)
    verify(schedule)
    return schedule


def find_protocol(name: str) -> str:
    for protocol in PROTOCOLS:
        if protocol.lower() == str(name).lower():
            return protocol
    raise ValueError(f"unknown protocol {name!r}: choose from {', '.join(PROTOCOLS)}")


def _usual_attributes(collective: Collective, loader: Loader) -> MscclAttributes:
    in_place = type(collective) in COLLECTIVES.values() and not isinstance(collective, AllToAll)
    return MscclAttributes(in_place, out_of_place=not (in_place and loader.is_original))


def _restated(
    attributes: MscclAttributes, protocol: str | None, least: int | None, most: int | None
) -> MscclAttributes:
    attributes = attributes._replace(protocol=find_protocol(protocol or attributes.protocol))
    if least is None and most is None:
        return attributes
    if attributes.max_bytes is not None and attributes.max_bytes < attributes.min_bytes:
        # An empty window has no end to keep.
        attributes = attributes._replace(min_bytes=0, max_bytes=None)
    least = attributes.min_bytes if least is None else least
    most = attributes.max_bytes if most is None else most
    if least < 0 or (most is not None and most < max(least, 1)):
        raise ValueError(f"no call has from {least} to {most} bytes")
    return attributes._replace(min_bytes=least, max_bytes=most)


def _holds_on(schedule: Schedule, attributes: MscclAttributes) -> bool:
    """Whether its proof covers these attributes too."""
    own = schedule.terms
    return (
        own is not None
        and own.in_place >= attributes.in_place
        and own.out_of_place >= attributes.out_of_place
        and replace(schedule, terms=attributes).capacity >= schedule.capacity
    )


def _document(schedule: Schedule, loader: Loader) -> Document:
    collective, attributes = schedule.collective, schedule.terms
    assert attributes
    names = [name for name, kind in COLLECTIVES.items() if kind is type(collective)]
    names.sort(key=lambda name: name not in loader.collectives)
    likes = [collective.root if collective.has_root else r for r in range(collective.ranks)]
    sizes = [(collective.chunks(like, INPUT), collective.chunks(like, OUTPUT)) for like in likes]
    whole = max(1, *map(max, sizes))
    if isinstance(collective, Tabulated) and collective.per_loop:
        whole = collective.per_loop
    elif not names:  # A loader takes every buffer of a custom collective to have the whole length.
        sizes = [(inputs and whole, outputs and whole) for inputs, outputs in sizes]
    coll = collective.label if isinstance(collective, Tabulated) else [*names, "custom"][0]
    blocks = collective.ranks if coll in COUNTED_BY_BLOCK else 1
    gpus = [
        Gpu(rank, *sizes[rank], scratch_chunks(lanes), 0, _blocks(lanes))
        for rank, lanes in enumerate(schedule.lanes)
    ]
    document = Document(
        name=schedule.name,
        proto=attributes.protocol,
        nchannels=max((block.chan + 1 for gpu in gpus for block in gpu.blocks), default=1),
        nchunksperloop=whole // blocks,
        ngpus=collective.ranks,
        coll=coll,
        inplace=int(attributes.in_place),
        outofplace=None if loader.is_original else int(attributes.out_of_place),
        minBytes=None,
        maxBytes=None,
        gpus=gpus,
    )
    least = -(-attributes.min_bytes // blocks)
    most = attributes.max_bytes and attributes.max_bytes // blocks
    if most is not None and most < max(least, 1):
        _set_window(document, *EMPTY_WINDOW)
    elif most is not None and most not in (NO_END, NO_END - 1):  # As a file with no end is read.
        _set_window(document, least, most)
    elif loader.is_original and least < DEFAULT_END and any(gpu.s_chunks for gpu in gpus):
        # MSCCL allocates scratch for a call of maxBytes as it starts, so there must be an end.
        _set_window(document, least, DEFAULT_END - 1)
    else:
        document.minBytes, document.maxBytes = least, NO_END if loader.room.fused_steps else 0
    return document


def _set_window(document: Document, least: int, most: int) -> None:
    """Both ends are included, but MSCCL's maxBytes is not."""
    document.minBytes, document.maxBytes = least, most + (document.outofplace is None)


def _blocks(lanes: tuple[Lane, ...]) -> list[ThreadBlock]:
    """A step has one dependency, and its others go on nops before it."""
    numbers: list[list[int]] = []  # What each step's number will be.
    for lane in lanes:
        numbers.append(own := [])
        rows = waits = 0
        for step in lane:
            waits += len(step.after)
            if step.sources:
                rows, waits = rows + (waits or 1), 0
            own.append(rows - 1)
    awaited = {other for lane in lanes for step in lane for other in step.after}
    return [_block(id, lane, numbers, awaited) for id, lane in enumerate(lanes)]


def _block(
    id: int, lane: Lane, numbers: list[list[int]], awaited: set[tuple[int, int]]
) -> ThreadBlock:
    send = recv = -1
    chan, run = 0, ReduceRun(in_place=True)
    rows: list[Row] = []
    waits: list[tuple[int, int]] = []
    for index, step in enumerate(lane):
        if step.after:
            waits += [(other, numbers[other][at]) for other, at in step.after]
        if not step.sources:
            continue
        dependency = waits.pop() if waits else (-1, -1)
        while waits:
            rows.append(Row(len(rows), "nop", "i", -1, "o", -1, 0, *waits.pop(0), 0))
        src = dst = _UNUSED
        reads, receives, sends = 0, False, False
        for source in step.sources:
            if isinstance(source, Wire):
                recv, chan, receives = source.peer, source.channel, True
            else:
                src, reads = source, reads + 1
        for target in step.targets:
            if isinstance(target, Place):
                dst = target
            else:
                send, chan, sends = target.peer, target.channel, True
        type = _TYPES[reads == 2, reads > 0, receives, dst is not _UNUSED, sends]
        # A loader wants a valid place even where it ignores it.
        src, dst = src if reads else dst, src if dst is _UNUSED else dst
        row = Row(
            len(rows),
            type,
            BUFFERS[src.buffer],
            src.position,
            BUFFERS[dst.buffer],
            dst.position,
            step.chunks,
            *dependency,
            int((id, index) in awaited),
        )
        if run.is_spoilt_by(row):
            rows[-1] = rows[-1]._replace(hasdep=1)  # Which keeps the two apart.
            run = ReduceRun(in_place=True)
        run.add(row)
        rows.append(row)
    return ThreadBlock(id, send, recv, chan, 0, rows)


def _text(document: Document) -> str:
    """In the subset of XML that the loaders read."""
    name = printable(str(document.name))
    attributes = {
        **vars(document),
        "name": escape(name).encode("ascii", "xmlcharrefreplace").decode(),
    }
    shown = list(attributes.items())[: list(attributes).index("gpus")]
    lines = ["<algo " + " ".join(f'{k}="{v}"' for k, v in shown if v is not None) + ">"]
    if has_empty_window(document):
        lines.append("  <!-- No call lies between minBytes and maxBytes: no loader picks this. -->")
    step = "      <step " + " ".join(f'{field}="%s"' for field in Row._fields[:-1]) + "/>"
    for gpu in document.gpus:
        lines.append('  <gpu id="{}" i_chunks="{}" o_chunks="{}" s_chunks="{}">'.format(*gpu))
        for block in gpu.blocks:
            lines.append('    <tb id="{}" send="{}" recv="{}" chan="{}">'.format(*block))
            lines += [step % row[:-1] for row in block.rows]
            lines.append("    </tb>")
        lines.append("  </gpu>")
    return "\n".join([*lines, "</algo>"])
