"""The passes, in order."""

from collections.abc import Iterator

from plait.compiler.dependencies import find_dependencies
from plait.compiler.fusion import drop_dead_stores, fuse_sends, merge_sends
from plait.compiler.lanes import assign_lanes
from plait.compiler.lending import lend_for_reading, lend_for_replies
from plait.compiler.messages import make_messages
from plait.compiler.timeline import Timeline
from plait.language.program import Program
from plait.language.schedule import Schedule

_TIMELINE_PASSES = (
    fuse_sends,
    drop_dead_stores,
    lend_for_replies,
    lend_for_reading,
    merge_sends,
)


def run_passes(program: Program, fuses: bool = True) -> Iterator[tuple[str, Timeline | Schedule]]:
    timeline = make_messages(program)
    yield make_messages.__name__, timeline
    for change in _TIMELINE_PASSES if fuses else ():
        change(timeline)
        yield change.__name__, timeline
    find_dependencies(timeline)
    yield assign_lanes.__name__, assign_lanes(timeline)


def lower(program: Program, fuses: bool = True) -> Schedule:
    """The program's schedule, not yet verified.

    Fusion saves a core work, but ties connections into one lane. Without it, and the loans that
    build on it, no link ever waits for a slower one unless it needs the data.
    """
    *_, (_, schedule) = run_passes(program, fuses)
    assert isinstance(schedule, Schedule)
    return schedule
