"""What `plait check` finds out about a file."""

import os
from dataclasses import dataclass, field

from plait.compiler.verifier import Verdict, verify
from plait.compiler.verifier.links import check_links
from plait.errors import VerificationError
from plait.formats.msccl.document import Document
from plait.formats.msccl.loaders import LOADERS, find_loader, hazards, refusals
from plait.formats.msccl.reading import read_document, verified
from plait.language.schedule import Schedule
from plait.text import counted
from plait.topology import Topology
from plait.topology.placement import check_topology


@dataclass(frozen=True)
class Report:
    """A right schedule has a `schedule` and its `verdict`, and a wrong one an `error`.

    `refusals` has, for each dialect, the reasons why its loader would not take the file.
    """

    schedule: Schedule | None = None
    verdict: Verdict | None = None
    error: VerificationError | None = None
    warnings: list[str] = field(default_factory=list)
    refusals: dict[str, list[str]] = field(default_factory=dict)

    @property
    def is_right(self) -> bool:
        return self.error is None

    def __str__(self) -> str:
        """Without the warnings."""
        if not self.schedule:
            return str(self.error)
        schedule = self.schedule
        takers = [LOADERS[name].title for name, problems in self.refusals.items() if not problems]
        steps = sum(len(lane) for own in schedule.lanes for lane in own)
        return (
            f"{schedule.name} is right: {schedule.collective}, {counted(steps, 'step')}\n"
            f"{self.verdict}\n  within the limits of: {', '.join(takers) or 'no loader'}"
        )


def check(
    path: str | os.PathLike[str],
    *,
    topology: Topology | None = None,
    dialect: str | None = None,
    root: int | None = None,
) -> Report:
    """Verify a file of MSCCL-IR XML, or with "-" the standard input.

    With `topology`, a message over a link that does not exist is wrong too. Warnings are about the
    loader of `dialect`, or else those that the file is written for. A file that cannot be read
    raises ValueError or OSError.
    """
    if topology is not None:
        check_topology(topology)
    wanted = dialect and find_loader(dialect)
    document = read_document(path)
    try:
        schedule = verified(document, root)
        if topology is not None:
            check_links(schedule, topology)
    except VerificationError as error:
        return Report(error=error)
    verdict = verify(schedule)
    refused = {name: refusals(document, loader) for name, loader in LOADERS.items()}
    is_original = document.outofplace is None
    warnings = [*_doubts(document, verdict), *hazards(document, schedule)] + [
        f"{loader.title} would refuse it: {'; '.join(refused[name])}"
        for name, loader in LOADERS.items()
        if refused[name] and (loader is wanted if wanted else loader.is_original == is_original)
    ]
    return Report(schedule, verdict, None, warnings, refused)


def _doubts(document: Document, verdict: Verdict) -> list[str]:
    doubts = []
    if not verdict._values.is_checked:
        doubts.append(f'coll="{document.coll}" states no contract, so its result is not checked')
    if not verdict.same_bits:
        doubts.append(
            f"{verdict._values.disagreement}, so their results may differ in the last bits"
        )
    rows = (pair for gpu in document.gpus for block in gpu.blocks for pair in enumerate(block.rows))
    for index, row in rows:
        if row.s != index:
            doubts.append(
                f'the step on line {row.line} has s="{row.s}", but counts as step {index}'
            )
            break
    if document.oddities:
        doubts.append(f"loaders read little of XML, and may stop at {', '.join(document.oddities)}")
    return doubts
