"""Several schedules' times across lengths, as a table or a plot."""

from importlib.util import find_spec
from pathlib import Path

from plait._util.text import counted
from plait._util.units import bytes_text, seconds_text
from plait.simulator.results import Simulation
from plait.topology import Topology

_FORMATS = (".png", ".svg", ".pdf")
_BOUND = "lower bound"


def check_plot(path: Path) -> None:
    """Before the simulations, which may take long."""
    if path.suffix.lower() not in _FORMATS or not path.parent.is_dir():
        raise ValueError(
            f"cannot plot to {path}: give a {', '.join(_FORMATS)} in a folder that exists"
        )
    if not find_spec("matplotlib"):
        raise ValueError("a plot needs Matplotlib: install it with `pip install 'plait[plot]'`")


class Comparison:
    """It keeps only the times, since a simulation holds every message."""

    def __init__(self, topology: Topology, lengths: list[int]) -> None:
        self._topology, self._lengths, self._is_sliced = topology, lengths, False
        self._times: dict[str, dict[str, dict[int, float]]] = {}  # By collective, name and length.

    def add(self, name: str, simulation: Simulation) -> None:
        collective, nbytes = simulation.schedule.collective, simulation.nbytes
        rows = self._times.setdefault(
            str(collective).replace(f" on {counted(collective.ranks, 'rank')}", ""), {}
        )
        rows.setdefault(name.removeprefix(f"{collective.name}="), {})[nbytes] = simulation.seconds
        self._is_sliced |= simulation.slices > 1
        rows[_BOUND] = rows.pop(_BOUND, {}) | {nbytes: simulation.bound.seconds}

    def __str__(self) -> str:
        tables = []
        for collective, rows in self._times.items():
            best = {
                n: min(t[n] for name, t in rows.items() if name != _BOUND) for n in self._lengths
            }
            lines = [["", *(f"{bytes_text(n)} " for n in self._lengths)]]
            for name, times in rows.items():
                marks = {n: " *"[name != _BOUND and times[n] <= best[n] * 1.001] for n in times}
                lines.append([name, *(seconds_text(times[n]) + marks[n] for n in self._lengths)])
            width = max(map(len, rows))
            text = (
                f"{name:{width}}" + "".join(f"{c:>12}" for c in cells) for name, *cells in lines
            )
            title = f"{collective} on {self._topology}, with * for the quickest"
            tables.append("\n".join([title, *map(str.rstrip, text)]))
        note = "\nChunks travel whole. In slices, chains and trees gain most."
        return "\n\n".join(tables) + note * (not self._is_sliced)

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 4.5 * len(self._times)), layout="constrained")
        for number, (collective, rows) in enumerate(self._times.items(), 1):
            axes = figure.add_subplot(len(self._times), 1, number, xscale="log", yscale="log")
            lines = [
                axes.plot(
                    *zip(*times.items(), strict=True),
                    "k:" if name == _BOUND else f"{'osd^v<>p'[k % 8]}-",
                )[0]
                for k, (name, times) in enumerate(rows.items())
            ]
            axes.set_xticks(self._lengths, map(bytes_text, self._lengths))
            axes.set_xticks([], minor=True)
            axes.set(xlabel="Larger array", ylabel="Seconds")
            # Matplotlib would take what stands between dollar signs for a formula.
            axes.set_title(f"{collective} on {self._topology}", parse_math=False)
            legend = axes.legend(lines, list(rows), loc="upper left", bbox_to_anchor=(1, 1))
            for label in legend.get_texts():
                label.set_parse_math(False)
        figure.savefig(path)
