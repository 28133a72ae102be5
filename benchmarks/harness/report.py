"""What a section found, as tables for people and as JSON."""

import operator
from dataclasses import asdict, dataclass, field
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Figure:
    """A measurement, and the target that `compare.py --check` holds it to."""

    name: str
    value: float
    relation: str
    target: float
    unit: str = ""

    @property
    def met(self) -> bool:
        return bool(RELATIONS[self.relation](self.value, self.target))  # JSON refuses NumPy's.

    def as_json(self, target: bool) -> dict[str, Any]:
        if target:
            return asdict(self) | {"met": self.met}
        return {"name": self.name, "value": self.value, "unit": self.unit}


@dataclass
class Result:
    title: str
    columns: list[str]
    rows: list[list[Any]]
    figures: list[Figure] = field(default_factory=list)
    samples: dict[str, Any] = field(default_factory=dict)  # Every round, for the JSON alone.

    def as_json(self, targets: bool) -> dict[str, Any]:
        return asdict(self) | {"figures": [figure.as_json(targets) for figure in self.figures]}


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{1 if abs(value) >= 20 else 2}f}"
    return "" if value is None else str(value)


def show_table(console: Console, title: str, columns: list[str], rows: list[list[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    console.print(title, style="bold", highlight=False)
    console.print(table)


def figure_row(name: str, value: float, unit: str) -> list[str]:
    measured = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return [name, f"{measured} {unit}".strip()]


def show_figures(console: Console, figures: list[Figure]) -> None:
    rows = [figure_row(figure.name, figure.value, figure.unit) for figure in figures]
    show_table(console, "Summary", ["Figure", "Measured"], rows)


def show_targets(console: Console, figures: list[Figure]) -> None:
    rows = [
        [
            *figure_row(figure.name, figure.value, figure.unit),
            f"{figure.relation} {figure.target:g} {figure.unit}".strip(),
            "[green]met[/]" if figure.met else "[red]MISSED[/]",
        ]
        for figure in figures
    ]
    show_table(console, "Targets", ["Figure", "Measured", "Target", ""], rows)
