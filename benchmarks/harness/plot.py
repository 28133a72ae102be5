"""The pictures of the placements and of the README."""

from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from harness.peers import MPI
from plait.cli.sizes import size_name

# Okabe and Ito's colours, which readers who are colour-blind can tell apart.
STYLES = {"Plait": ("#0072B2", "o"), "Open MPI": ("#E69F00", "s"), "Gloo": ("#009E73", "^")}

Samples = dict[str, dict[str, dict[str, dict[int, list[float]]]]]


def draw(samples: Samples, title: str, path: Path) -> None:
    """`samples` holds every round by collective (a row), library, placement and size (a panel)."""
    some_library = next(iter(next(iter(samples.values())).values()))
    placements, sizes = list(some_library), list(next(iter(some_library.values())))
    inches = (2.2 + 2.6 * max(len(sizes), 2), 1.2 + 1.5 * len(samples))
    figure = Figure(figsize=inches, layout="constrained")
    grid = figure.subplots(len(samples), len(sizes), sharex="col", sharey=True, squeeze=False)
    for row, (collective, libraries) in zip(grid, samples.items(), strict=True):
        for axes, nbytes in zip(row, sizes, strict=True):
            for index, (library, by_placement) in enumerate(libraries.items()):
                colour, marker = STYLES[library]
                rounds = [by_placement[placement][nbytes] for placement in placements]
                shift = 0.22 * (index - (len(libraries) - 1) / 2)
                heights = [height + shift for height in range(len(placements))]
                axes.hlines(heights, [*map(min, rounds)], [*map(max, rounds)], colour, alpha=0.4)
                axes.plot([*map(median, rounds)], heights, marker, c=colour, ms=4, label=library)
            axes.set_title(f"{collective}, {size_name(nbytes)}", fontsize=9, loc="left")
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())
            axes.set_yticks(range(len(placements)), placements)
            axes.set_ylim(len(placements) - 0.5, -0.5)
            axes.tick_params(labelsize=8, labelbottom=True)
            axes.grid(color="0.92")
            axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(
        f"{title}\nµs a call: the median, and the range of the rounds", x=0.01, ha="left"
    )
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def draw_all_reduce(samples: dict[str, dict[str, list[float]]], path: Path) -> None:
    """`samples` holds every round by contender and size, as JSON has them."""
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes, sizes = figure.subplots(), list(map(int, samples["plait"]))
    lines = {
        "Gloo": (["gloo"], *STYLES["Gloo"]),
        "Best of Open MPI, MPICH and Intel MPI": (
            [n for n in MPI if n in samples],
            *STYLES["Open MPI"],
        ),
        "Plait": (["plait"], *STYLES["Plait"]),
        "Plait, with arrays from comm.empty": (["plait-shared"], "#56B4E9", "D"),
    }
    for label, (names, colour, marker) in lines.items():
        times = [min(median(samples[name][str(nbytes)]) for name in names) for nbytes in sizes]
        axes.loglog(sizes, times, f"{marker}-", c=colour, ms=4, label=label)
    axes.set_xticks(sizes, map(size_name, sizes))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.set(title="Float32 all-reduce from Python, two ranks on one machine", ylabel="µs a call")
    axes.minorticks_off()
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center left", fontsize=8, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "plait"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
