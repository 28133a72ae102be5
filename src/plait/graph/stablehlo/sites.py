"""The collectives of a module, each with what the passes have decided about it so far."""

from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir

from plait._util.text import printable
from plait.graph.findings import Finding, Outcome
from plait.graph.stablehlo.editing import Operation, ancestors, attribute, within
from plait.graph.stablehlo.groups import COLLECTIVES

_KINDS = {name.partition(".")[2] for name in COLLECTIVES} | {"ragged_all_to_all"}


@dataclass
class Site:
    op: Operation | None  # None once there is no collective left.
    collective: str
    where: str
    outcome: Outcome = "kept"
    reason: str = ""

    def finding(self) -> Finding:
        return Finding(self.collective, self.where, self.outcome, self.reason)


def find_sites(root: Operation) -> list[Site]:
    return [Site(op, kind, _where(op)) for op in within(root) if (kind := kind_of(op))]


def kind_of(op: Operation) -> str | None:
    """The collective that `op` is, in whichever dialect."""
    dialect, _, name = op.name.partition(".")
    if name == "custom_call":
        name = getattr(attribute(op, "call_target_name"), "value", "")
        return name if name == "ragged_all_to_all" else None
    if name not in _KINDS:
        return None
    return name if dialect == "stablehlo" else op.name


def _where(op: Operation) -> str:
    if place := source_line(op.location):
        return place
    symbols = (attribute(each, "sym_name") for each in ancestors(op))
    return next(
        (f"@{printable(symbol.value)}" for symbol in symbols if symbol is not None), "module"
    )


def source_line(location: Any) -> str | None:
    if isinstance(location, ir.FileLineColLoc):
        file, line = printable(location.filename), location.start_line
        return (f"line {line}" if file == "-" else f"{file}:{line}") if line else None
    if isinstance(location, ir.NameLoc):
        return source_line(location.child_loc)
    if isinstance(location, ir.CallSiteLoc):
        return source_line(location.callee) or source_line(location.caller)
    if isinstance(location, ir.FusedLoc):
        return next(filter(None, map(source_line, location.locations)), None)
    return None
