"""Write docs/reference/api.md from the signatures and docstrings of Plait's public names."""

import ast
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import plait

PAGE = Path(__file__).parent / "reference/api.md"
NATIVE = "plait._native"
STUB = Path(plait.__file__).with_name("_native.pyi")

INTRODUCTION = """\
# API reference

`python docs/generate_api.py` writes this page from the signatures and docstrings in the source.
[The guides](../README.md#guides) have examples. [`plait.jax.jit`](../guides/jax.md) and
[`plait.msccl`](mscclang.md) follow other libraries' interfaces, and have pages of their own."""

# The names of `plait` that lead the page. Its other names follow them.
FIRST = {
    "Communicators": "init Communicator Work wait_all wait_any Envelope status",
    "Errors": "PlaitError MismatchError PeerLostError StallError RoutingError VerificationError",
    "Writing algorithms": "algorithm Algorithm Program Chunk INPUT OUTPUT SCRATCH Collective "
    "AllReduce Reduce Broadcast AllGather Gather ReduceScatter Scatter AllToAll",
}
MODULES = ["plait.algorithms", "plait.topology", "plait.gpu", "plait.bench", "plait.torch"]


def definitions(body: list[ast.stmt]) -> dict[str, Any]:
    return {node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def syntax(thing: Any) -> Any:
    """A class's or a function's definition. A native class has one in the stub."""
    is_native = thing.__module__ == NATIVE
    file = STUB if is_native else Path(str(sys.modules[thing.__module__].__file__))
    return definitions(ast.parse(file.read_text("utf-8")).body)[thing.__name__]


def signature(name: str, function: ast.FunctionDef, module: str) -> str:
    """As a caller writes it: without `self`, private keywords and annotations."""
    if is_property(function):
        return name
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    shown = []
    for each in ast.unparse(function.args).split(", "):
        parameter, _, default = each.partition("=")
        if default.isidentifier() or default.rpartition(".")[2].isupper():
            each = f"{parameter}={value_of(default, module)}"
        if parameter not in ("self", "cls") and not parameter.startswith("_"):
            shown.append(each)
    return f"{name}({', '.join(shown).removesuffix(', *')})"


def value_of(name: str, module: str) -> str:
    """A constant's name means nothing to the reader, so a number stands for itself."""
    with suppress(AttributeError):
        if isinstance(value := attrgetter(name)(sys.modules[module]), int | float):
            return f"{value:g}" if isinstance(value, float) else str(value)
    return name


def is_property(function: ast.FunctionDef) -> bool:
    return any(ast.unparse(each).endswith("property") for each in function.decorator_list)


def docstring(owner: type, function: ast.FunctionDef) -> str:
    if owner.__module__ != NATIVE or is_property(function):
        return ast.get_docstring(function) or ""
    method = vars(owner)[function.name]
    lines = (method.__doc__ or "").splitlines()
    if type(method).__module__ == "nanobind":  # It puts the signature first.
        del lines[0]
    return "\n".join(lines).strip()


def describe_class(name: str, cls: type) -> Iterator[str]:
    node, bases = syntax(cls), list(filter(is_shown_base, cls.__mro__[1:]))
    attributes = [ast.unparse(each.target) for each in node.body if isinstance(each, ast.AnnAssign)]
    methods = []
    for owner in [*(base for base in cls.__mro__[1:] if base.__module__ == NATIVE), cls]:
        for member, function in definitions(syntax(owner).body).items():
            if member.startswith("_") or not isinstance(function, ast.FunctionDef):
                continue
            text = docstring(owner, function)
            if is_property(function) and not text:
                attributes.append(member)
            elif text or not any(hasattr(base, member) for base in bases):
                call = signature(f"{name}.{member}", function, owner.__module__)
                methods.append(f"- **`{call}`**{indented(text)}")
    yield ast.get_docstring(node) or ""
    if bases:
        yield f"Derives from {listed(base.__name__ for base in bases)}."
    if public := [each for each in attributes if not each.startswith("_")]:
        yield f"Attributes: {listed(public)}."
    yield from methods


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def is_shown_base(base: type) -> bool:
    if base.__module__ == "builtins":
        return base.__name__.endswith("Error") and base is not OSError
    return base.__name__ in plait.__all__ and base is getattr(plait, base.__name__)


def indented(text: str) -> str:
    return "".join(f"\n  {line}".rstrip(" ") for line in text.splitlines())


def describe(module: Any, name: str) -> Iterator[str]:
    thing, full_name = getattr(module, name), f"{module.__name__}.{name}"
    yield f"### {full_name}"
    if inspect.isclass(thing):
        yield from describe_class(name, thing)
    elif callable(thing):
        function = syntax(inspect.unwrap(thing))
        yield f"`{signature(full_name, function, thing.__module__)}`"
        yield ast.get_docstring(function) or ""
    else:
        yield f"A constant of the type `{type(thing).__name__}`."


def page() -> str:
    first = {title: names.split() for title, names in FIRST.items()}
    taken = {name for names in first.values() for name in names}
    rest = [name for name in plait.__all__ if name not in taken and f"plait.{name}" not in MODULES]
    sections = [(title, plait, names) for title, names in first.items()]
    sections.append(("Compiler and tools", plait, sorted(rest, key=str.lower)))
    sections += [(each.__name__, each, each.__all__) for each in map(import_module, MODULES)]
    paragraphs = [INTRODUCTION]
    for title, module, names in sections:
        paragraphs.append(f"## {title}")
        for name in names:
            paragraphs += describe(module, name)
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
