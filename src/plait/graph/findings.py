"""What the passes did with each collective of a graph, and why."""

from collections import Counter
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

Graph = TypeVar("Graph")
Outcome = Literal["removed", "rewritten", "kept"]


@dataclass(frozen=True)
class Finding:
    """One collective. `where` is a line or a name, and `reason` a phrase with no full stop."""

    collective: str
    where: str
    outcome: Outcome
    reason: str

    def __str__(self) -> str:
        return f"{self.where}: {self.collective} {self.outcome}: {self.reason}"


@dataclass(frozen=True)
class Optimized(Generic[Graph]):
    """A graph after the passes, with a finding for each collective that it had."""

    graph: Graph
    findings: tuple[Finding, ...]

    @property
    def report(self) -> str:
        counts = Counter(finding.outcome for finding in self.findings)
        total = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        return "\n".join([*map(str, self.findings), total or "no collectives"])
