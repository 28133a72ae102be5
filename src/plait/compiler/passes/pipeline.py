"""The passes, in order."""

from collections.abc import Iterator
from functools import lru_cache

from plait.compiler.passes.dependencies import find_dependencies
from plait.compiler.passes.folding import fold_orbit
from plait.compiler.passes.fusion import drop_dead_stores, fuse_sends, merge_sends
from plait.compiler.passes.lanes import assign_lanes
from plait.compiler.passes.lending import lend_for_reading, lend_for_replies
from plait.compiler.passes.messages import make_messages
from plait.compiler.passes.neighbours import split_ranges
from plait.compiler.passes.recall import recall_loans
from plait.compiler.passes.timeline import Timeline
from plait.language.program import Algorithm, Program
from plait.language.schedule import Schedule
from plait.language.symmetry import Orbit, Rotation, Symmetric, SymmetricAlgorithm

# The first read both ends of a message, and the others all of one rank's steps.
_MESSAGE_PASSES = (fuse_sends, drop_dead_stores, lend_for_replies)
_RANK_PASSES = (lend_for_reading, merge_sends)


def run_passes(program: Program) -> Iterator[tuple[str, Timeline | Schedule]]:
    timeline = make_messages(program)
    yield make_messages.__name__, timeline
    for change in _MESSAGE_PASSES if program.fuses else ():
        change(timeline)
        yield change.__name__, timeline
    if isinstance(program, Orbit):
        fold_orbit(timeline, Rotation(program.collective, program.has_shares))
        yield fold_orbit.__name__, timeline
    for change in _RANK_PASSES if program.fuses else ():
        change(timeline)
        yield change.__name__, timeline
    find_dependencies(timeline)
    schedule = assign_lanes(timeline)
    if isinstance(program, Orbit):
        own = schedule.lanes[:1]
        schedule = Symmetric(program.name, program.collective, own, has_shares=program.has_shares)
    yield assign_lanes.__name__, schedule


def lower(program: Program, keeps_ranges: bool = False) -> Schedule:
    """The program's schedule, not yet verified. By default, each step has one chunk."""
    *_, (_, schedule) = run_passes(program if keeps_ranges else split_ranges(program))
    assert isinstance(schedule, Schedule)
    return schedule


@lru_cache(maxsize=256)
def lower_compactly(algorithm: Algorithm, ranks: int, root: int) -> Schedule:
    """As `lower`, but only rank 0's steps where symmetry gives those of the others."""
    if isinstance(algorithm, SymmetricAlgorithm) and ranks > 2:
        return lower(algorithm.orbit(ranks))
    return lower(algorithm.trace(ranks, root=root))


@lru_cache(maxsize=256)
def phase_schedule(algorithm: Algorithm, ranks: int, root: int) -> Schedule:
    """Not yet verified. It has no loans, which would have to end within each run of the phase."""
    return recall_loans(lower_compactly(algorithm, ranks, root))
