"""From a schedule or a program to MSCCL-IR XML in one dialect."""

from dataclasses import replace
from html import escape

from plait.compiler.dataflow import program_of
from plait.compiler.loaders import Options, lower_for_loaders, unfuse
from plait.compiler.verifier import verify
from plait.formats.msccl.document import (
    BUFFERS,
    COLLECTIVES,
    KINDS,
    PROTOCOLS,
    Document,
    Gpu,
    Row,
    ThreadBlock,
    merges,
)
from plait.formats.msccl.loaders import MOST_MERGED, Loader, find_loader, refusals
from plait.garbage import no_collection
from plait.language.collectives import AllToAll, Collective
from plait.language.places import INPUT, OUTPUT, Place
from plait.language.program import Program
from plait.language.schedule import Lane, Schedule, Terms, Wire, scratch_chunks
from plait.language.tabulated import Tabulated
from plait.text import printable

_TYPES: dict[tuple[bool, ...], str] = {kind: name for name, kind in KINDS.items()}
_NO_END = 1 << 40  # Bytes. Only RCCL is known to take 0 for that.
_UNUSED = Place(INPUT, -1)


class LimitError(ValueError):
    """A loader would refuse a schedule that is right."""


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
    """
    if not isinstance(source, Schedule | Program):
        raise TypeError(f"expected a schedule, such as plait.compile returns, not {source!r}")
    if instances < 1:
        raise ValueError(f"a schedule needs at least one instance, not {instances}")
    loader = find_loader(dialect)
    own = source.terms if isinstance(source, Schedule) else None
    terms = _restated(
        own or _usual_terms(source.collective, loader), protocol, min_bytes, max_bytes
    )
    if in_place is not None:
        terms = terms._replace(in_place=in_place, out_of_place=not in_place)
    with no_collection():
        if isinstance(source, Schedule) and _holds_on(source, terms) and instances == 1:
            schedule = source if terms == own else replace(source, terms=terms)
        else:
            program = program_of(source) if isinstance(source, Schedule) else source
            room = loader.room if limits else None
            schedule = lower_for_loaders(
                program, Options(terms, room, instances, fuses=program.fuses)
            )
        if not loader.room.fused_steps:
            schedule = unfuse(schedule)
        verify(schedule)
        document = _document(schedule, loader)
        if limits and (problems := refusals(document, loader)):
            raise LimitError(f"{loader.title} would refuse {source.name}: {'; '.join(problems)}")
        return _text(document)


def find_protocol(name: str) -> str:
    for protocol in PROTOCOLS:
        if protocol.lower() == str(name).lower():
            return protocol
    raise ValueError(f"unknown protocol {name!r}: choose from {', '.join(PROTOCOLS)}")


def _usual_terms(collective: Collective, loader: Loader) -> Terms:
    in_place = type(collective) in COLLECTIVES.values() and not isinstance(collective, AllToAll)
    return Terms(in_place, out_of_place=not (in_place and loader.is_original))


def _restated(terms: Terms, protocol: str | None, least: int | None, most: int | None) -> Terms:
    least = terms.min_bytes if least is None else least
    most = terms.max_bytes if most is None else most
    if least < 0 or (most is not None and most < max(least, 1)):
        raise ValueError(f"no call has from {least} to {most} bytes")
    protocol = find_protocol(protocol or terms.protocol)
    return terms._replace(protocol=protocol, min_bytes=least, max_bytes=most)


def _holds_on(schedule: Schedule, terms: Terms) -> bool:
    """Whether its proof covers these terms too."""
    own = schedule.terms
    return (
        own is not None
        and own.in_place >= terms.in_place
        and own.out_of_place >= terms.out_of_place
        and replace(schedule, terms=terms).capacity >= schedule.capacity
    )


def _document(schedule: Schedule, loader: Loader) -> Document:
    collective, terms = schedule.collective, schedule.terms
    assert terms
    names = [name for name, kind in COLLECTIVES.items() if kind is type(collective)]
    names.sort(key=lambda name: name not in loader.collectives)
    likes = [collective.root if collective.has_root else r for r in range(collective.ranks)]
    sizes = [(collective.chunks(like, INPUT), collective.chunks(like, OUTPUT)) for like in likes]
    whole = max(1, *map(max, sizes))
    if isinstance(collective, Tabulated) and collective.per_loop:
        whole = collective.per_loop
    elif not names:  # A loader takes every buffer of a custom collective to have the whole length.
        sizes = [(inputs and whole, outputs and whole) for inputs, outputs in sizes]
    gpus = [
        Gpu(rank, *sizes[rank], scratch_chunks(lanes), 0, _blocks(lanes))
        for rank, lanes in enumerate(schedule.lanes)
    ]
    most = terms.max_bytes or (_NO_END if loader.room.fused_steps else 0)
    return Document(
        name=schedule.name,
        proto=terms.protocol,
        nchannels=max((block.chan + 1 for gpu in gpus for block in gpu.blocks), default=1),
        nchunksperloop=whole,
        ngpus=collective.ranks,
        coll=collective.label if isinstance(collective, Tabulated) else [*names, "custom"][0],
        inplace=int(terms.in_place),
        outofplace=None if loader.is_original else int(terms.out_of_place),
        minBytes=terms.min_bytes,
        maxBytes=most + (loader.is_original and most != _NO_END),
        gpus=gpus,
    )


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
    chan = run = 0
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
        run = run + 1 if type == "re" and rows and merges(rows[-1], row) else 1
        if run > MOST_MERGED or (run > 1 and rows[-1].cnt != row.cnt):
            rows[-1], run = rows[-1]._replace(hasdep=1), 1  # Which keeps the two apart.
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
    step = "      <step " + " ".join(f'{field}="%s"' for field in Row._fields[:-1]) + "/>"
    for gpu in document.gpus:
        lines.append('  <gpu id="{}" i_chunks="{}" o_chunks="{}" s_chunks="{}">'.format(*gpu))
        for block in gpu.blocks:
            lines.append('    <tb id="{}" send="{}" recv="{}" chan="{}">'.format(*block))
            lines += [step % row[:-1] for row in block.rows]
            lines.append("    </tb>")
        lines.append("  </gpu>")
    return "\n".join([*lines, "</algo>"])
