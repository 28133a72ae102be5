"""What a loader takes without complaint, and then hangs on or runs to a wrong result."""

from collections.abc import Iterator
from dataclasses import replace

from plait.compiler.verifier import verify
from plait.errors import VerificationError
from plait.language.schedule import Schedule
from plait.msccl.lowering import blocking_step
from plait.msccl.xml.document import KINDS, MAX_MERGED, Document, ReduceRun
from plait.msccl.xml.loaders import Loader, unchecked_limits
from plait.msccl.xml.selection import (
    COUNTED_BY_BLOCK,
    counts_one_block,
    has_empty_window,
    ignored_argument,
)


def step_hazards(document: Document, schedule: Schedule) -> Iterator[str]:
    """Those of the way in which every loader reads and runs steps."""
    if error := blocking_step(schedule):
        yield (
            "for long arrays a loader sends a step's chunks one by one, and thread block "
            f"{error.lane} of rank {error.rank} may then block for ever on a full connection"
        )
    if line := _wrongly_merged(document):
        yield (
            f"a loader may merge the step on line {line} into the re steps before it, which is "
            f"right only for up to {MAX_MERGED} of equal cnt that neither wait nor read their sum"
        )
    yield from document.misreadings.values()


def call_hazards(document: Document, schedule: Schedule, loader: Loader) -> Iterator[str]:
    """Those of a call that this loader picks the file for, even if it has the file's root."""
    if has_empty_window(document) or document.coll not in loader.collectives:
        return
    for problem in unchecked_limits(document):
        yield f"{problem}, which a loader does not notice"
    if document.coll in COUNTED_BY_BLOCK and not counts_one_block(document):
        yield (
            f"a loader divides one rank's block of a {document.coll} by nchunksperloop, which here "
            f"counts the blocks of all {document.ngpus} ranks, so its chunks are too short"
        )
    if schedule.collective.has_root and (absent := _absent_buffer(document, schedule)):
        yield absent
    if loader.is_original and document.coll == "alltoall":
        if not is_right_out_of_place(schedule):
            yield "MSCCL runs every alltoall out of place, and this one is right only in place"
        if document.name == "2D":
            yield 'for an alltoall named "2D", MSCCL runs its own, which overwrites the input'


def argument_hazard(document: Document, schedule: Schedule) -> str | None:
    """A file is right for one root or peer, and a loader picks it for all."""
    argument = ignored_argument(document.coll, document.ngpus)
    if not argument or has_empty_window(document):
        return None
    own = f"root {schedule.collective.root}" if argument == "root" else "the peers that it names"
    return f"a loader picks it whatever a call's {argument} is, but it is right only for {own}"


def is_right_out_of_place(schedule: Schedule) -> bool:
    """Whatever its attributes claim."""
    attributes = schedule.terms
    assert attributes
    try:
        if not attributes.out_of_place:
            verify(replace(schedule, terms=attributes._replace(in_place=False, out_of_place=True)))
    except VerificationError:
        return False
    return True


def _wrongly_merged(document: Document) -> int | None:
    """The line of the first such step."""
    for block in (block for gpu in document.gpus for block in gpu.blocks):
        run = ReduceRun(bool(document.inplace))
        for row in block.rows:
            if run.is_spoilt_by(row):
                return row.line
            run.add(row)
    return None


def _absent_buffer(document: Document, schedule: Schedule) -> str | None:
    """Out of place, NCCL lets ranks other than the root pass NULL for the root's buffer."""
    assert schedule.terms
    if not schedule.terms.out_of_place:
        return None
    letter, name = ("o", "output") if document.coll in ("reduce", "gather") else ("i", "input")
    for gpu in (gpu for gpu in document.gpus if gpu.id != schedule.collective.root):
        for row in (row for block in gpu.blocks for row in block.rows):
            kind = KINDS[row.type]
            if letter in (row.srcbuf,) * kind.reads_src + (row.dstbuf,) * kind.writes_dst:
                return (
                    f"rank {gpu.id} uses its {name}, but in a {document.coll} only the root "
                    "need give a loader one"
                )
    return None
