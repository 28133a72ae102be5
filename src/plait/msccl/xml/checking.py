"""What `plait check` finds out about a file."""

import os
from dataclasses import dataclass, field

from plait._util.text import counted
from plait.compiler.verifier import Analysis, Verdict, analyze
from plait.compiler.verifier.links import check_links
from plait.errors import VerificationError
from plait.language.schedule import Schedule
from plait.msccl.xml.document import Document
from plait.msccl.xml.hazards import argument_hazard, call_hazards, step_hazards
from plait.msccl.xml.loaders import LOADERS, Loader, find_loader, parser_refusals, refusals
from plait.msccl.xml.reading import read_document, verified
from plait.msccl.xml.selection import has_empty_window
from plait.topology import Topology
from plait.topology.placement import check_topology


@dataclass(frozen=True)
class Report:
    """A right schedule has a `schedule` and its `verdict`, and a wrong one an `error`.

    `refusals` has, for each dialect, the reasons why its loader would not take the file.
    `hazards` are those warnings for which a loader that takes it can hang or give a wrong result.
    """

    schedule: Schedule | None = None
    verdict: Verdict | None = None
    error: VerificationError | None = None
    warnings: list[str] = field(default_factory=list)
    refusals: dict[str, list[str]] = field(default_factory=dict)
    hazards: list[str] = field(default_factory=list)
    _is_picked: bool = field(default=True, repr=False)

    @property
    def is_right(self) -> bool:
        return self.error is None

    @property
    def is_safe(self) -> bool:
        """Right, and with no hazard under a loader. `plait check` exits with 0 for just these."""
        return self.is_right and not self.hazards

    def __str__(self) -> str:
        """Without the warnings."""
        if not self.schedule:
            return str(self.error)
        schedule = self.schedule
        takers = [LOADERS[name].title for name, problems in self.refusals.items() if not problems]
        steps = sum(len(lane) for own in schedule.lanes for lane in own)
        verdict = "is right, but unsafe under a loader" if self.hazards else "is right"
        lines = [
            f"{schedule.name} {verdict}: {schedule.collective}, {counted(steps, 'step')}",
            str(self.verdict),
            f"  within the limits of: {', '.join(takers) or 'no loader'}",
        ]
        if not self._is_picked:
            lines.append("  picked by a loader: never, as no call is within minBytes and maxBytes")
        return "\n".join(lines)


def check(
    path: str | os.PathLike[str],
    *,
    topology: Topology | None = None,
    dialect: str | None = None,
    root: int | None = None,
) -> Report:
    """Verify a file of MSCCL-IR XML, or with "-" the standard input.

    With `topology`, a message over a link that does not exist is wrong too. Warnings and hazards
    are about the loader of `dialect`, or else those that the file is written for. `root` is that of
    every call, which a loader does not check. A file that cannot be read raises ValueError or
    OSError.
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
    analysis = analyze(schedule)
    refused = {name: refusals(document, loader) for name, loader in LOADERS.items()}
    is_original = document.outofplace is None
    loaders = {
        name: loader
        for name, loader in LOADERS.items()
        if (loader is wanted if wanted else loader.is_original == is_original)
    }
    risks, hazards = _risks(document, schedule, list(loaders.values()), root is not None)
    warnings = [*_doubts(document, analysis), *risks] + [
        f"{loader.title} would refuse it: {'; '.join(refused[name])}"
        for name, loader in loaders.items()
        if refused[name]
    ]
    is_picked = not has_empty_window(document)
    return Report(schedule, analysis.verdict, None, warnings, refused, hazards, is_picked)


def _risks(
    document: Document, schedule: Schedule, loaders: list[Loader], has_one_root: bool
) -> tuple[list[str], list[str]]:
    """All that could go wrong under a loader, and those of them that can under one of `loaders`."""
    risks = list(step_hazards(document, schedule))
    takers = [loader for loader in loaders if not parser_refusals(document, loader)]
    if not takers:
        return risks, []
    risks += dict.fromkeys(
        each for taker in takers for each in call_hazards(document, schedule, taker)
    )
    if not (argument := argument_hazard(document, schedule)):
        return risks, risks
    return [*risks, argument], risks if has_one_root else [*risks, argument]


def _doubts(document: Document, analysis: Analysis) -> list[str]:
    doubts = []
    if not analysis.values.is_checked:
        doubts.append(f'coll="{document.coll}" states no contract, so its result is not checked')
    if not analysis.verdict.same_bits:
        doubts.append(
            f"{analysis.values.disagreement}, so their results may differ in the last bits"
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
