"""Pictures as users ask for them."""

from plait.language.places import INPUT, OUTPUT
from plait.simulator import Simulation
from plait.visualize.figure import figure
from plait.visualize.page import page

_FORMATS = {"html": page, "svg": figure}


def show(simulation: Simulation, format: str = "html") -> str:
    """The text of a self-contained file, to be saved as UTF-8.

    "html" is a page that steps through the chunks' moves, and "svg" a static figure.
    """
    if not isinstance(simulation, Simulation):
        raise TypeError(f"expected the result of plait.simulate, not {simulation!r}")
    if format not in _FORMATS:
        raise ValueError(f"unknown format {format!r}: choose from {', '.join(_FORMATS)}")
    _check_size(simulation)
    return _FORMATS[format](simulation)


def _check_size(simulation: Simulation) -> None:
    """Each of these becomes an element, and a browser slows down past some 100,000 of them."""
    topology, collective = simulation.topology, simulation.schedule.collective
    smaller = "a smaller topology of the same shape"
    shorter = f"longer slices, or {smaller}" if simulation.slices > 1 else smaller
    chunks = sum(
        max(collective.chunks(rank, INPUT), collective.chunks(rank, OUTPUT))
        for rank in range(topology.ranks)
    )
    for count, things, limit, advice in (
        (topology.ranks, "ranks", 256, smaller),
        (len(topology.switches), "switches", 256, smaller),
        (len(simulation.links), "links", 5_000, smaller),
        (len(simulation.messages), "messages", 20_000, shorter),
        (len(simulation.starts), "steps", 100_000, shorter),
        (chunks, "chunks on all ranks", 70_000, f"fewer chunks, or {smaller}"),
    ):
        if count > limit:
            raise ValueError(
                f"{count:,} {things} are too many to draw: the limit is {limit:,}. "
                f"Use {advice}. `plait simulate` gives the figures without a picture"
            )
