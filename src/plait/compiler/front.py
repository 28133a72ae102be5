"""The compiler as users call it."""

import operator
from collections.abc import Callable

from plait.compiler.composition_binding import whole_schedule
from plait.compiler.passes.channels import split_channels
from plait.compiler.passes.neighbours import join_neighbours, split_ranges
from plait.compiler.passes.pipeline import lower, run_passes
from plait.compiler.verifier import verify
from plait.compiler.verifier.links import check_links
from plait.language.composition import Composer, View
from plait.language.program import Algorithm, Program
from plait.language.schedule import Schedule
from plait.topology import Topology


def compile(
    algorithm: Algorithm | Composer, ranks: int | Topology, *, root: int = 0, channels: int = 1
) -> Schedule:
    """Compile an algorithm for a topology, or for a number of ranks on one host.

    A wrong one raises VerificationError.
    """
    topology = _checked(algorithm, ranks, root, channels)
    if isinstance(algorithm, Composer):
        whole = whole_schedule(View(algorithm, topology, root))
    else:
        whole = lower(_grouping(channels)(algorithm.trace(topology, root=root)), keeps_ranges=True)
    verify(whole)  # First, so that an error names chunks as the author does.
    check_links(whole, topology)
    schedule = split_channels(whole, operator.index(channels))
    verify(schedule)
    return schedule


def stages(
    algorithm: Algorithm | Composer, ranks: int | Topology, *, root: int = 0, channels: int = 1
) -> dict[str, str]:
    """The text of the algorithm after each pass, by the pass's name.

    A program is not verified, so a wrong one can be looked at.
    """
    topology = _checked(algorithm, ranks, root, channels)
    if isinstance(algorithm, Composer):
        stage: object = whole_schedule(View(algorithm, topology, root))
        texts = {"compose": str(algorithm.compose(topology, root, root)), "expand": str(stage)}
    else:
        program = algorithm.trace(topology, root=root)
        texts = {"trace": str(program)}
        program = (grouping := _grouping(channels))(program)
        texts[grouping.__name__] = str(program)
        for name, stage in run_passes(program):
            texts[name] = str(stage)
    assert isinstance(stage, Schedule)
    texts[split_channels.__name__] = str(split_channels(stage, channels))
    return texts


def _grouping(channels: int) -> Callable[[Program], Program]:
    """Several channels are for long arrays, whose chunks gain nothing by travelling together."""
    return join_neighbours if channels == 1 else split_ranges


def _checked(algorithm: object, ranks: int | Topology, root: int, channels: int) -> Topology:
    if not isinstance(algorithm, Algorithm | Composer):
        raise TypeError(f"expected a function decorated with @plait.algorithm, not {algorithm!r}")
    if channels < 1:
        raise ValueError(f"a schedule needs at least one channel, not {channels}")
    if isinstance(ranks, Topology):
        return ranks
    return Topology((0,) * algorithm.collective(ranks, root).ranks)
