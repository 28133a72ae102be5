"""Rotational symmetry: rank r does what rank 0 does, with all ranks and shares numbered r on.

An algorithm of this kind is compiled, proved and costed on rank 0's steps alone, which grow with
the number of ranks and not with its square.
"""

from dataclasses import dataclass, replace
from typing import TypeVar

from plait.language.collectives import AllReduce, AllToAll, Collective
from plait.language.places import INPUT, OUTPUT, Place
from plait.language.program import Algorithm, Program
from plait.language.schedule import Back, Lane, Schedule, Source, Step, Target, Wire

_Operand = TypeVar("_Operand", Source, Target)


class Orbit(Program):
    """The operations for owner 0 alone. Those for each other owner are their rotation."""

    @property
    def has_shares(self) -> bool:
        return self.collective.parts > 1


class SymmetricAlgorithm(Algorithm):
    """One that is a loop over `owners`, with the same body for each."""

    def orbit(self, ranks: int) -> Orbit:
        program = Orbit(self.collective(ranks, parts=self.parts(ranks)), self.name)
        self.write(program)
        return program


def symmetric(algorithm: Algorithm) -> Algorithm:
    return SymmetricAlgorithm(**vars(algorithm))


def owners(p: Program) -> range:
    """The ranks, for the outer loop of a symmetric algorithm."""
    return range(1) if isinstance(p, Orbit) else p.ranks


@dataclass(frozen=True, eq=False, repr=False)
class Symmetric(Schedule):
    """A schedule that holds rank 0's lanes alone."""

    has_shares: bool = False  # It is an all-reduce in which each rank owns some of the chunks.

    @property
    def rotation(self) -> "Rotation":
        return Rotation(self.collective, self.has_shares)


def lanes_of(schedule: Schedule, rank: int) -> tuple[Lane, ...]:
    if not isinstance(schedule, Symmetric):
        return schedule.lanes[rank]
    rotation = schedule.rotation
    return tuple(tuple(rotation.step(step, rank) for step in lane) for lane in schedule.lanes[0])


def written_out(schedule: Schedule) -> Schedule:
    """With the lanes of every rank."""
    if not isinstance(schedule, Symmetric):
        return schedule
    lanes = tuple(lanes_of(schedule, rank) for rank in range(schedule.collective.ranks))
    return Schedule(schedule.name, schedule.collective, lanes)


class Rotation:
    """Renumbers things by `shift` ranks. It maps the contract of a rootless built-in to itself."""

    def __init__(self, collective: Collective, has_shares: bool) -> None:
        self._collective, self._ranks = collective, collective.ranks
        ranks, parts = collective.ranks, collective.parts
        # How many positions one rank moves a chunk of each buffer. Scratch stays as it is.
        self.strides = [parts * (len(collective.blocks(0, b)) > 1) for b in (INPUT, OUTPUT)] + [0]
        if isinstance(collective, AllReduce) and has_shares and parts % ranks == 0:
            self.strides[:2] = [parts // ranks] * 2

    def operand(self, operand: _Operand, shift: int) -> _Operand:
        if isinstance(operand, Wire | Back):
            return type(operand)((operand.peer + shift) % self._ranks, operand.channel)
        return self.place(operand, shift)

    def place(self, place: Place, shift: int) -> Place:
        if not (stride := self.strides[place.buffer]):
            return place
        return Place(place.buffer, (place.position + shift * stride) % (stride * self._ranks))

    def sources(self, sources: tuple[Source, ...], shift: int, rank: int) -> tuple[Source, ...]:
        """Of a step that lands on `rank`. They keep the order of ranks, and so a sum its bits."""
        moved = [self.operand(source, shift) for source in sources]
        if len(moved) > 2:  # Two operands commute.
            moved.sort(key=lambda source: source.peer if isinstance(source, Wire) else rank)
        return tuple(moved)

    def step(self, step: Step, rank: int) -> Step:
        """What one of rank 0's steps is on `rank`."""
        if not rank:
            return step
        targets = tuple([self.operand(target, rank) for target in step.targets])
        return replace(step, sources=self.sources(step.sources, rank, rank), targets=targets)

    def piece(self, block: int, part: int, shift: int) -> tuple[int, int]:
        collective, ranks = self._collective, self._ranks
        if isinstance(collective, AllReduce):
            return block, (part + shift * self.strides[INPUT]) % collective.parts
        if isinstance(collective, AllToAll):
            return (block // ranks + shift) % ranks * ranks + (block + shift) % ranks, part
        return (block + shift) % ranks, part

    def mask(self, ranks: int, shift: int) -> int:
        return (ranks << shift | ranks >> self._ranks - shift) & (1 << self._ranks) - 1
