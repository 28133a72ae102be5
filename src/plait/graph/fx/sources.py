"""Reads from a function's source the calls that it makes, given one line that it reaches."""

import ast
import inspect
import linecache
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

_UNKNOWN = object()

_UNNAMED: dict[type, str] = {
    ast.Lambda: "<lambda>",
    ast.ListComp: "<listcomp>",
    ast.SetComp: "<setcomp>",
    ast.DictComp: "<dictcomp>",
}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_EXITS = (ast.Return, ast.Continue, ast.Break)


@dataclass(frozen=True)
class SourceCall:
    """A value is known only if it is a constant, or a dotted name that is never assigned to."""

    line: int
    function: object
    arguments: list[object]
    keywords: dict[str, object]


def certain_calls(
    name: str, file: str, line: int, names: Mapping[str, object]
) -> Iterator[SourceCall]:
    """Of the function `name` around `line`, which starts with the values in `names`."""
    function = _find_function(name, file, line)
    if function is None:
        return
    uses = (each for each in ast.walk(function) if isinstance(each, ast.Name))
    assigned = {each.id for each in uses if isinstance(each.ctx, ast.Store)}
    known = {key: value for key, value in names.items() if key not in assigned}
    for node, certain in _walk(function, line, True):
        if isinstance(node, _EXITS) and (node.end_lineno or 0) >= line:
            return
        if certain and isinstance(node, ast.Call):
            arguments = [_value(each, known) for each in node.args]
            keywords = {each.arg: _value(each.value, known) for each in node.keywords if each.arg}
            yield SourceCall(node.lineno, _value(node.func, known), arguments, keywords)


def _find_function(name: str, file: str, line: int) -> ast.AST | None:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # The file has been edited since it was imported.
        return None
    innermost = None
    for node in ast.walk(tree):
        own = node.name if isinstance(node, ast.FunctionDef) else _UNNAMED.get(type(node))
        if own == name and _spans(node, line):
            innermost = node
    return innermost


def _spans(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


def _walk(parent: ast.AST, line: int, certain: bool) -> Iterator[tuple[ast.AST, bool]]:
    """Each node after its children, and whether it runs whenever `line` does."""
    for child in ast.iter_child_nodes(parent):
        if not isinstance(child, _SCOPES):
            runs = certain and _runs_with(child, parent, line)
            yield from _walk(child, line, runs)
            yield child, runs


def _runs_with(child: ast.AST, parent: ast.AST, line: int) -> bool:
    """A loop is taken to run."""
    match parent:
        case ast.If() if child is not parent.test:
            branch = parent.body if child in parent.body else parent.orelse
            return any(_spans(each, line) for each in branch)
        case ast.IfExp():
            return child is parent.test
        case ast.BoolOp():
            return child is parent.values[0]
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            return not any(each.ifs for each in parent.generators)
    return not isinstance(child, ast.ExceptHandler | ast.match_case)


def _value(node: ast.expr, names: Mapping[str, object]) -> object:
    match node:
        case ast.Constant():
            return node.value
        case ast.Name():
            return names.get(node.id, _UNKNOWN)
        case ast.Attribute():
            owner = _value(node.value, names)
            if isinstance(owner, ModuleType):
                return vars(owner).get(node.attr, _UNKNOWN)
            # A property of the program's must not run on a report's account.
            return inspect.getattr_static(owner, node.attr, _UNKNOWN)
    return _UNKNOWN
