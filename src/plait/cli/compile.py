"""`plait compile`: an algorithm as MSCCL-IR XML."""

import os
import sys
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from plait._util.garbage import stop_collection
from plait.cli.exits import FAULT_FOUND, fail, reported_errors
from plait.cli.sizes import parse_size
from plait.cli.sources import TOPOLOGY_HELP, built_in, is_xml, read_topology

if TYPE_CHECKING:
    from plait.language import Program, Schedule

_FILES = "For a built-in algorithm or a schedule file"
_BUILT_IN = "For a built-in algorithm"


class CompileCommand(TyperCommand):
    """Options end at a script: the rest belongs to it, even `--help`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.params if each.param_type_name == "option"]
        valued = {name for each in options if not getattr(each, "is_flag", 0) for name in each.opts}
        for at, (before, word) in enumerate(pairwise(["", *args])):
            if not word.startswith("-") and before not in valued:
                if _is_script(word) and before != "--":
                    args = [*args[:at], "--", *args[at:]]
                break
        return super().parse_args(ctx, args)


def _is_script(source: str) -> bool:
    is_path = source.endswith(".py") or os.sep in source or os.path.isfile(source)
    return is_path and not is_xml(source)


def _option(*names: str, panel: str = _FILES, **facts: Any) -> Any:
    return typer.Option(*names, rich_help_panel=panel, show_default=False, **facts)


def compile(
    context: typer.Context,
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="An MSCCLang script; a built-in algorithm, as in ring or all_gather=ring; "
            "or an .xml file to put into another dialect.",
        ),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="ARGS", help="The script's own. Plait's go before a script."),
    ] = None,
    dialect: Annotated[str, typer.Option(help="The loader: msccl, azure or rccl.")] = "msccl",
    no_limits: Annotated[
        bool, typer.Option("--no-limits", help="Write it even if that loader would refuse it.")
    ] = False,
    ranks: Annotated[int | None, _option(panel=_BUILT_IN, metavar="N", help="How many.")] = None,
    topology: Annotated[
        str | None, _option(panel=_BUILT_IN, help=f"Instead of --ranks: {TOPOLOGY_HELP}")
    ] = None,
    root: Annotated[int | None, _option(help="The root's rank.")] = None,
    instances: Annotated[
        int | None, _option(help="Cut every chunk among so many copies of the schedule.")
    ] = None,
    in_place: Annotated[
        bool | None, _option("--in-place/--out-of-place", help="Write it for those calls only.")
    ] = None,
    protocol: Annotated[str | None, _option(help="Simple, LL or LL128.")] = None,
    min_bytes: Annotated[
        str | None, _option(metavar="SIZE", help="The shortest call that the loader uses it for.")
    ] = None,
    max_bytes: Annotated[str | None, _option(metavar="SIZE", help="The longest.")] = None,
) -> None:
    """Verify an algorithm, and print it as MSCCL-IR XML."""
    stop_collection()
    if _is_script(source):
        common = ("source", "arguments", "dialect", "no_limits")
        if given := [n for n, v in context.params.items() if n not in common and v is not None]:
            fail(f"--{given[0].replace('_', '-')} is not for a script, which states that itself")
        return _compile_script(source, arguments or [], dialect, not no_limits)
    if arguments:
        fail(f"{source} is no script, so it takes options such as --ranks, not {arguments[0]!r}")
    is_file = is_xml(source)

    from plait.msccl.xml import load, to_xml
    from plait.msccl.xml.writing import LimitError

    with reported_errors():
        if is_file and (ranks is not None or topology is not None):
            fail(f"{source} states its own ranks. To check its links, use plait check --topology")
        found = load(source, root=root) if is_file else _built_in(source, ranks, topology, root)
        least, most = (
            None if size is None else parse_size(size) for size in (min_bytes, max_bytes)
        )
        try:
            text = to_xml(
                found,
                dialect,
                in_place=in_place,
                protocol=protocol,
                min_bytes=least,
                max_bytes=most,
                instances=1 if instances is None else instances,
                limits=not no_limits,
            )
        except LimitError as error:
            fail(f"{error}. --no-limits writes it all the same", FAULT_FOUND)
        print(text, flush=True)
        if found.collective.has_root and found.collective.ranks > 1:
            _note_root(found.collective.root, is_picked=(least, most) != (None, None))


def _note_root(root: int, is_picked: bool) -> None:
    outcome = (
        f"every call within these sizes must have root {root}"
        if is_picked
        else f"none will pick this file. If every call has root {root}, add --min-bytes 0"
    )
    print(f"plait: loaders ignore a call's root, so {outcome}", file=sys.stderr)


def _compile_script(path: str, arguments: list[str], dialect: str, limits: bool) -> None:
    from plait.msccl.scripts import compile_script

    for option in {each.partition("=")[0] for each in arguments} & {"--dialect", "--no-limits"}:
        print(f"plait: {option} goes to the script. Put Plait's options before it", file=sys.stderr)
    with reported_errors():
        text = compile_script(path, arguments, dialect, limits=limits)
        if not text:
            print(f"plait: {path} has printed nothing. Does it call XML()?", file=sys.stderr)
        print(text, end="", flush=True)


def _built_in(
    source: str, ranks: int | None, shape: str | None, root: int | None
) -> "Program | Schedule":
    import plait
    from plait.compiler.verifier.links import check_program_links
    from plait.msccl.xml.parsing import MAX_RANKS

    if shape is None and ranks is None:
        built_in(source, plait.topology.mesh(2, 2))
        raise ValueError(f"{source} needs --ranks or --topology")
    if ranks is not None and not 1 <= ranks <= MAX_RANKS:
        raise ValueError(f"--ranks must be from 1 to {MAX_RANKS}, not {ranks}")
    topology = read_topology(shape) if shape else plait.topology.Topology((0,) * (ranks or 1))
    if ranks not in (None, topology.ranks):
        raise ValueError(f"--ranks is {ranks}, but the topology is {topology}")
    algorithm = built_in(source, topology, root)
    root = root or 0
    if not isinstance(algorithm, plait.Algorithm):
        return plait.compile(algorithm, topology, root=root)
    program = algorithm.trace(topology, root=root)
    check_program_links(program)
    return program
