"""What a plan runs on: the engine on a `cpu`, or the kernel on a `gpu`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Generic, NamedTuple, TypeVar

from plait.planner.sources import Source
from plait.planner.spec import Constraints
from plait.topology import Topology

CandidateT = TypeVar("CandidateT")


class Ranked(NamedTuple, Generic[CandidateT]):
    """A candidate with its times at a planned length, in the unit of its target's cost model."""

    candidate: CandidateT
    predicted: float
    measured: float | None = None  # By `plait tune`.


class Target(ABC, Generic[CandidateT]):
    """Makes and scores candidates. It is part of the planner's cache keys, and so hashable."""

    # Whether a forced precision is used even where it would shorten no message.
    quantizes_without_saving: ClassVar[bool]

    @abstractmethod
    def candidates(
        self, sources: list[Source], topology: Topology, root: int, constraints: Constraints
    ) -> list[CandidateT]:
        """The ways in which it can run the sources."""

    @abstractmethod
    def rank(
        self, candidates: list[CandidateT], constraints: Constraints, length: int
    ) -> Iterator[Ranked[CandidateT]]:
        """The best for blocks of this length comes first, and often no other is asked for."""
