"""From a document to the schedule that a loader would run. Steps keep their numbers."""

import os
import sys
from bisect import bisect_left
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NoReturn, TypeVar

from plait._util.garbage import no_collection
from plait._util.text import is_schedule_path
from plait.compiler.verifier import verify
from plait.compiler.verifier.roots import verify_with_any_root
from plait.errors import VerificationError
from plait.language.collectives import Collective, max_blocks
from plait.language.places import SCRATCH, Buffer, Place, name_range
from plait.language.schedule import Action, Lane, MscclAttributes, Schedule, Step, Wire
from plait.language.tabulated import Tabulated
from plait.msccl.xml.document import BUFFERS, COLLECTIVES, KINDS, Document, Gpu, ThreadBlock
from plait.msccl.xml.parsing import parse
from plait.msccl.xml.selection import counts_one_block, window_end

_Element = TypeVar("_Element", Gpu, ThreadBlock)


def load(path: str | os.PathLike[str], *, root: int | None = None) -> Schedule:
    """Read and verify a file of MSCCL-IR XML, for `algorithm=` or `comm.run`.

    A wrong schedule raises VerificationError, and a file that cannot be read ValueError or OSError.
    A file does not state its root, so unless `root` does, it is the one for which it is right.
    """
    return verified(read_document(path), root)


def name_or_schedule(text: str) -> str | Schedule:
    """What a command's `--algorithm` stands for."""
    return load(text) if is_schedule_path(text) else text


def read_document(path: str | os.PathLike[str]) -> Document:
    """The path "-" is standard input."""
    if path == "-":
        return parse(sys.stdin.buffer, "<stdin>")
    with open(os.fspath(path), "rb") as file, no_collection():
        return parse(file, os.fspath(path))


def verified(document: Document, root: int | None = None) -> Schedule:
    with no_collection():
        schedule = _Reader(document).schedule()
    if root is None and schedule.collective.has_root:
        return verify_with_any_root(schedule)
    if root is not None:
        if not schedule.collective.has_root:
            raise ValueError(
                f"{document.source} is a schedule of {schedule.collective}, which has no root"
            )
        schedule = replace(schedule, collective=replace(schedule.collective, root=root))
    verify(schedule)
    return schedule


class _Reader:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._name = document.name or Path(document.source).stem
        self._place = cache(lambda letter, offset: Place(Buffer(BUFFERS.index(letter)), offset))

    def schedule(self) -> Schedule:
        document = self._document
        for name in ("ngpus", "nchunksperloop"):
            if getattr(document, name) < 1:
                self._fail(document.line, f"{name} must be at least 1")
        for name in ("inplace", "outofplace"):
            if getattr(document, name) not in (0, 1, None):
                self._fail(document.line, f"{name} must be 0 or 1")
        for name in ("minBytes", "maxBytes", "nthreads"):
            if (getattr(document, name) or 0) < 0:
                self._fail(document.line, f"{name} cannot be negative")
        gpus = self._in_order(document.gpus, document.ngpus, "gpu", document.line)
        most = document.maxBytes
        if document.outofplace is None:  # The original loader's upper end is exclusive.
            most = max(window_end(document) - 1, 0)
        blocks = document.ngpus if counts_one_block(document) else 1
        attributes = MscclAttributes(
            in_place=bool(document.inplace),
            out_of_place=bool(document.outofplace) or not document.inplace,
            protocol=document.proto or "Simple",
            min_bytes=(document.minBytes or 0) * blocks,
            max_bytes=most * blocks if most else None,
        )
        collective = self._collective(gpus, attributes)
        return Schedule(self._name, collective, tuple(map(self._lanes, gpus)), attributes)

    def _collective(self, gpus: list[Gpu], attributes: MscclAttributes) -> Collective:
        document = self._document
        ranks, chunks = document.ngpus, document.nchunksperloop
        if kind := COLLECTIVES[document.coll]:
            blocks = 1 if counts_one_block(document) else max_blocks(kind(ranks))
            if chunks % blocks:
                problem = f"{document.coll} needs nchunksperloop to be a multiple of {blocks}"
                self._fail(document.line, problem)
            return kind(ranks, parts=chunks // blocks)
        sizes = [(max(gpu.i_chunks, 0), max(gpu.o_chunks, 0)) for gpu in gpus]
        if not attributes.out_of_place:
            sizes = [(max(chunks, *both),) * 2 for both in sizes]
        return Tabulated(ranks, sizes=tuple(sizes), label=document.coll, per_loop=chunks)

    def _in_order(self, found: list[_Element], count: int, tag: str, line: int) -> list[_Element]:
        by_id: dict[int, _Element] = {}
        for element in found:
            if not 0 <= element.id < count:
                problem = f"with {count} of <{tag}>, an id is 0 to {count - 1}, not {element.id}"
                self._fail(element.line, problem)
            if (first := by_id.setdefault(element.id, element)) is not element:
                self._fail(element.line, f"the <{tag}> on line {first.line} has id {first.id} too")
        if missing := set(range(count)) - by_id.keys():
            self._fail(line, f"ngpus is {count}, but there is no <gpu> for rank {min(missing)}")
        return [by_id[id] for id in range(count)]

    def _lanes(self, gpu: Gpu) -> tuple[Lane, ...]:
        if min(gpu[1:4]) < 0:
            self._fail(gpu.line, "a buffer cannot have a negative number of chunks", gpu.id)
        blocks = self._in_order(gpu.blocks, len(gpu.blocks), "tb", gpu.line)
        progress = [_published(block) for block in blocks]
        return tuple(self._lane(gpu, block, progress) for block in blocks)

    def _lane(self, gpu: Gpu, block: ThreadBlock, progress: list[list[tuple[int, int]]]) -> Lane:
        for peer in (block.send, block.recv):
            if peer == gpu.id or not -1 <= peer < self._document.ngpus:
                self._fail(block.line, f"rank {peer} is not a peer", gpu.id, block.id)
        if block.chan < 0:
            self._fail(block.line, f"there is no channel {block.chan}", gpu.id, block.id)
        incoming, outgoing = (Wire(block.recv, block.chan),), (Wire(block.send, block.chan),)
        last = max((k for k, row in enumerate(block.rows) if row.type != "nop"), default=-1)
        steps = []
        for index, row in enumerate(block.rows[: last + 1]):  # A loader drops trailing nops.
            site, kind = (gpu.id, block.id, index), KINDS[row.type]
            src, dst = self._place(row.srcbuf, row.srcoff), self._place(row.dstbuf, row.dstoff)
            if (kind.receives and block.recv < 0) or (kind.sends and block.send < 0):
                lacking = "recv" if kind.receives and block.recv < 0 else "send"
                self._fail(
                    row.line, f'its type is {row.type}, but its <tb> has {lacking}="-1"', *site
                )
            for place in (src,) * kind.reads_src + (dst,) * kind.writes_dst:
                if place.buffer is SCRATCH and place.position + row.cnt > gpu.s_chunks:
                    problem = (
                        f"it uses {name_range(place, row.cnt)}, but s_chunks is {gpu.s_chunks}"
                    )
                    self._fail(row.line, problem, *site)
            after: tuple[tuple[int, int], ...] = ()
            if row.depid >= len(progress):
                self._fail(row.line, f"it waits for lane {row.depid}, which does not exist", *site)
            if row.depid >= 0 > row.deps:
                self._fail(row.line, f"it waits for step {row.deps}, which does not exist", *site)
            if row.depid >= 0:
                published = progress[row.depid]
                if (found := bisect_left(published, (row.deps, 0))) == len(published):
                    problem = (
                        f"it waits for ever for step {row.deps} of lane {row.depid}, "
                        'because no step from there on has hasdep="1"'
                    )
                    self._fail(row.line, problem, *site, fault="deadlock")
                after = ((row.depid, published[found][1]),)
            sources = (dst,) * kind.reads_dst + (src,) * kind.reads_src + incoming * kind.receives
            targets = (dst,) * kind.writes_dst + outgoing * kind.sends
            chunks, origin = row.cnt if sources else 1, self._document.at(row.line)
            steps.append(Step(Action.MOVE, sources, targets, after, chunks, origin))
        return tuple(steps)

    def _fail(self, line: int, problem: str, *site: int, fault: str = "malformed") -> NoReturn:
        where = ", ".join(map("{} {}".format, ("rank", "lane", "step"), site))
        message = f"{self._document.at(line)}: {self._name} is wrong{where and ' at ' + where}"
        rank, lane, step = (*site, None, None, None)[:3]
        raise VerificationError(f"{message}: {problem}", fault, rank, lane, step)


def _published(block: ThreadBlock) -> list[tuple[int, int]]:
    """The numbers that a thread block tells the others it has reached, each with its step.

    A loader folds nops into the next step, and counts only those that have a dependency.
    """
    published, number = [], 0
    for index, row in enumerate(block.rows):
        if row.hasdep and row.type != "nop":
            published.append((number, index))
        number += row.type != "nop" or row.depid >= 0
    return published
