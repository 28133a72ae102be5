"""Prove that a rank's phases fit together with those of the other ranks.

No rank sees the whole job. A phase states what each member brings, a rank proves that of itself
(in `sweeps.py`), and takes it on trust from the others. That is sound by induction over stages, if
every rank proves its own part and all members of a phase state the same.
"""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

from plait.compiler.verifier.expressions import MAX_QUANTISATIONS
from plait.errors import VerificationError, name_ranks
from plait.language.collectives import AllReduce, AllToAll
from plait.language.composition import Composition, Phase


class Sums(NamedTuple):
    """As far as the phases' contracts say."""

    rounds_once: bool
    in_rank_order: bool


def fail(whole: Composition, problem: str, fault: str = "result") -> NoReturn:
    message = f"{whole.name} is wrong at rank {whole.rank}: {problem}"
    raise VerificationError(message, fault, whole.rank)


def check_phases(whole: Composition) -> Sums:
    stages = [phase.stage for phase in whole.phases]
    if stages != sorted(set(stages)):
        fail(whole, "its phases are not in order of stage, one in each", "deadlock")
    if whole.addition and not whole.finished:
        fail(whole, f"{whole.collective} has nothing to add")
    is_square = isinstance(whole.collective, AllToAll) or (
        whole.addition and whole.input.columns == whole.everyone
    )
    if whole.exchange and not is_square:
        fail(whole, f"{whole.collective} has no chunk for every two ranks", "malformed")
    times = whole.conversions.quantisations
    if times > MAX_QUANTISATIONS or (times and whole.conversions.widens):
        fail(whole, "it quantizes a value for the third time, or a widened one", "precision")
    rounds_once, in_rank_order = True, not times
    for phase in whole.phases:
        _check_shape(whole, phase)
        if phase.reduces:
            total, is_ordered = _add_up(whole, phase)
            rounds_once &= total == whole.finished and total.bit_count() == len(phase.group)
            in_rank_order &= is_ordered
    return Sums(rounds_once, in_rank_order)


def check_agreement(whole: Composition, view: Callable[[int], Composition]) -> None:
    """Each rank compares with the next member of each phase, and with the next rank of the job.

    If every rank passes, what they compare has gone full circle, and so all have the same.
    """

    def shared(each: Composition) -> object:
        return each.collective, each.addition, each.exchange, each.conversions

    if shared(view(peer := (whole.rank + 1) % whole.collective.ranks)) != shared(whole):
        fail(whole, f"rank {peer} has another kind of composition", "malformed")
    for phase in whole.phases:
        peer = phase.group[(phase.group.index(whole.rank) + 1) % len(phase.group)]
        if phase not in view(peer).phases:
            fail(whole, f"rank {peer} does not have the phase {phase}", "deadlock")


def _check_shape(whole: Composition, phase: Phase) -> None:
    group, job = phase.group, whole.collective
    if len(set(group)) < len(group) or whole.rank not in group:
        fail(whole, f"a phase has a rank twice, or lacks this one: {group}", "malformed")
    if min(group) < 0 or max(group) >= job.ranks:
        fail(whole, f"a phase has a rank that the job lacks: {group}", "malformed")
    parts = phase.algorithm.parts(len(group), phase.root)
    has_rows = whole.has_rows(phase)
    for bundle in phase.bundles if parts > 1 or not has_rows else ():
        if bundle.rows > 1 or (parts > 1 and (has_rows or bundle.columns.bit_count() > parts)):
            fail(whole, f"a block has the wrong shape in {phase}", "malformed")


def _add_up(whole: Composition, phase: Phase) -> tuple[int, bool]:
    """The contributors of the phase's result, and whether it adds them in rank order."""
    if whole.addition or not whole.finished or len(phase.contributors) != len(phase.group):
        fail(whole, f"{name_ranks(phase.group)} have nothing to add")
    total, is_ordered = 0, True
    for contributors in phase.contributors:
        if total & contributors or not contributors:
            fail(whole, f"{name_ranks(phase.group)} count a contribution more than once")
        if total:  # Only the first may be a partial sum.
            is_ordered &= contributors.bit_count() == 1 and contributors > total
        total |= contributors
    # With no copy of a partial sum, each chunk is finished in one phase, and all get its bits.
    if phase.algorithm.collective is AllReduce and total != whole.finished:
        fail(whole, f"{name_ranks(phase.group)} all end with a partial sum")
    return total, is_ordered
