"""Sweeps: one rank's steps of a composition, each of which stands for a step on many chunks.

A rank's sweeps are a list, and a lane runs its own in that order. The sweeps of one *loop* take
turns: each does its first chunk, then each its second, and so on while it has any.
"""

from dataclasses import dataclass
from typing import NamedTuple

from plait.language.bundles import Bundle, bits
from plait.language.schedule import Form, Source, Target, Wire


class Store(NamedTuple):
    """Room for a version of every chunk. All but the first two are scratch."""

    number: int

    def __str__(self) -> str:
        return ("given", "made")[self.number] if self.number < 2 else f"spare {self.number}"


MADE = Store(1)  # The output for a chunk that the rank ends with, and else scratch.
GIVEN = Store(0)  # The input for a chunk that the rank starts with, and else as MADE.


@dataclass(frozen=True, slots=True)
class Peers:
    """As a source, the wire from each chunk's row; as a target, that to its column."""

    channel: int

    def __str__(self) -> str:
        return "each peer"


@dataclass(frozen=True, slots=True)
class Column:
    """As a source, the chunk of every row in turn. The rank's own row may have another store."""

    own: Store
    others: Store

    def __str__(self) -> str:
        return f"all rows of {self.others}"


Operand = Store | Wire | Peers | Column


class Duty(NamedTuple):
    """A step on each chunk of `bundle`. Its places are those of the phase's own schedule.

    A value is the mask of the ranks whose inputs are in it, or zero for data that is only moved.
    """

    bundle: Bundle
    sources: tuple[Source, ...]
    targets: tuple[Target, ...]
    values: tuple[int, ...]  # Of the sources.
    result: int
    form: Form


class Access(NamedTuple):
    """GIVEN counts as MADE here, since a call may be in place."""

    store: Store
    bundle: Bundle
    writes: bool


class Sweep(NamedTuple):
    """For each chunk of `bundle`, reduce the sources in order and store to all the targets.

    `after` and `behind` number other sweeps, which it waits for: the first in the same slice, and
    the second in the slice before. Each of its steps waits for the other's steps that touch the
    same chunk. Unless it `keeps_step` with the other, it may also wait for all the rest of them.
    """

    loop: int
    bundle: Bundle
    sources: tuple[Operand, ...]
    targets: tuple[Operand, ...]
    form: Form
    completes: bool = False  # It adds the last contribution, and so divides an average.
    lane: int | None = None  # None gives each chunk a lane of its own.
    after: tuple[int, ...] = ()
    behind: tuple[int, ...] = ()

    @property
    def quantizes(self) -> bool:
        return self.form.result and self.form.sources != (True,)

    @property
    def only_delivers(self) -> bool:
        """It copies input to output, which changes nothing if they are one array."""
        return self.sources == (GIVEN,) and self.targets == (MADE,) and not self.form.result

    @property
    def has_peers(self) -> bool:
        return isinstance(self.sources[0], Peers) or isinstance(self.targets[0], Peers)

    def keeps_step(self, other: "Sweep") -> bool:
        return self.bundle == other.bundle and self.lane is not None and other.lane is not None

    def accesses(self, everyone: int) -> list[Access]:
        found = []
        for source in self.sources:
            if isinstance(source, Store):
                found.append(Access(max(source, MADE), self.bundle, False))
            elif isinstance(source, Column):
                others = Bundle(everyone ^ self.bundle.rows, self.bundle.columns)
                found += [
                    Access(max(source.own, MADE), self.bundle, False),
                    Access(max(source.others, MADE), others, False),
                ]
        for target in () if self.only_delivers else self.targets:
            if isinstance(target, Store):
                found.append(Access(target, self.bundle, True))
        return found

    def __str__(self) -> str:
        row, column = (next(bits(mask), None) for mask in self.bundle)
        sources, targets = " + ".join(map(str, self.sources)), ", ".join(map(str, self.targets))
        chunks = f"{self.bundle.chunks()} from row {row}, column {column}"
        return f"lane {self.lane}, loop {self.loop}: {sources} -> {targets}  ({chunks})"


def conflicts(sweeps: list[Sweep], everyone: int) -> list[tuple[int, int, Access]]:
    """Each two sweeps of which one writes what the other touches, with what they share.

    The earlier comes first, and the access says whether that one writes.
    """
    found = []
    earlier: dict[Store, list[tuple[int, Bundle, bool]]] = {}
    written: dict[Store, list[tuple[int, Bundle, bool]]] = {}
    for number, sweep in enumerate(sweeps):
        for store, bundle, writes in sweep.accesses(everyone):
            rows, columns = bundle
            for other, theirs, wrote in (earlier if writes else written).get(store, ()):
                if theirs[1] & columns and theirs[0] & rows and other != number:
                    shared = Bundle(theirs.rows & rows, theirs.columns & columns)
                    found.append((other, number, Access(store, shared, wrote)))
            for users in (earlier, written) if writes else (earlier,):
                users.setdefault(store, []).append((number, bundle, writes))
    return found


def reuses_scratch(shared: Access, output: Bundle) -> bool:
    """For a conflict: whether the next slice's write could spoil what this slice still needs."""
    return shared.writes and (shared.store != MADE or shared.bundle.within(output) != shared.bundle)
