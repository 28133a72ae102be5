"""The passes, in order."""

import operator
from collections.abc import Iterator

from plait.compiler.channels import split_channels
from plait.compiler.dependencies import find_dependencies
from plait.compiler.fusion import drop_dead_stores, fuse_sends, merge_sends
from plait.compiler.lanes import assign_lanes
from plait.compiler.lending import lend_for_reading, lend_for_replies
from plait.compiler.messages import make_messages
from plait.compiler.timeline import Timeline
from plait.compiler.verifier import verify
from plait.language.program import Algorithm, Program
from plait.language.schedule import Schedule

_TIMELINE_PASSES = (
    fuse_sends,
    drop_dead_stores,
    lend_for_replies,
    lend_for_reading,
    merge_sends,
)


def _run(program: Program) -> Iterator[tuple[str, Timeline | Schedule]]:
    timeline = make_messages(program)
    yield make_messages.__name__, timeline
    for change in _TIMELINE_PASSES:
        change(timeline)
        yield change.__name__, timeline
    find_dependencies(timeline)
    yield assign_lanes.__name__, assign_lanes(timeline)


def lower(program: Program) -> Schedule:
    """The program's schedule, not yet verified."""
    *_, (_, schedule) = _run(program)
    assert isinstance(schedule, Schedule)
    return schedule


def compile(algorithm: Algorithm, ranks: int, *, root: int = 0, channels: int = 1) -> Schedule:
    """Compile an algorithm for `ranks` ranks. A wrong one raises VerificationError."""
    whole = lower(_trace(algorithm, ranks, root, channels))
    verify(whole)  # First, so that an error names chunks as the author does.
    schedule = split_channels(whole, operator.index(channels))
    verify(schedule)
    return schedule


def stages(algorithm: Algorithm, ranks: int, *, root: int = 0, channels: int = 1) -> dict[str, str]:
    """The text of the algorithm after each pass, by the pass's name. Nothing is verified."""
    program = _trace(algorithm, ranks, root, channels)
    texts = {"trace": str(program)}
    for name, stage in _run(program):
        texts[name] = str(stage)
    assert isinstance(stage, Schedule)
    texts[split_channels.__name__] = str(split_channels(stage, channels))
    return texts


def _trace(algorithm: Algorithm, ranks: int, root: int, channels: int) -> Program:
    if not isinstance(algorithm, Algorithm):
        raise TypeError(f"expected a function decorated with @plait.algorithm, not {algorithm!r}")
    if channels < 1:
        raise ValueError(f"a schedule needs at least one channel, not {channels}")
    return algorithm.trace(ranks, root=root)
