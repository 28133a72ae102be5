"""`plait run`: start a Python program as several local ranks."""

import os
import re
import shutil
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from plait.cli.exits import exit_on_signals, fail, needs_engine, reported_errors
from plait.runtime.pinning import Binding


class RunCommand(TyperCommand):
    """Options end at SCRIPT: the rest belongs to it, even `--help`."""

    allow_interspersed_args = False

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given, *_ = self.make_parser(ctx).parse_args(list(args))
        rest = given.get("args")
        late = isinstance(rest, list | tuple) and {"-n", "--ranks"} & {*rest}
        if late and not isinstance(given.get("ranks"), str):
            fail(f"put {min(late)} before {given['script']}: what follows a script is its own")
        return super().parse_args(ctx, args)


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The Python program to run.")],
    ranks: Annotated[int, typer.Option("-n", "--ranks", metavar="N", help="How many ranks.")],
    args: Annotated[
        list[str] | None, typer.Argument(metavar="ARGS", help="Passed to SCRIPT untouched.")
    ] = None,
    module: Annotated[
        bool, typer.Option("-m", "--module", help="SCRIPT names a module, as for python -m.")
    ] = False,
    bind: Annotated[
        Binding | None,
        typer.Option(
            help="What to pin each rank to.", show_default="core, if there is one for each rank"
        ),
    ] = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Let the other ranks run on after one fails.")
    ] = False,
    label: Annotated[bool, typer.Option(help="Start each line of output with its rank.")] = True,
) -> None:
    """Start N local ranks of a Python program."""
    needs_engine()  # Or each rank would say so in a traceback.
    from plait.runtime.launcher import launch

    exit_on_signals()
    with reported_errors():
        program = _module_arguments(script) if module else _script_arguments(script)
        command = [sys.executable, *program, *(args or ())]
        outcome = launch(command, ranks, bind=bind, keep_going=keep_going, label=label)
    if outcome.failures and not keep_going:
        # Last of all, or the errors that it caused on other ranks would bury it.
        fail(outcome.failures[0], outcome.status)
    raise typer.Exit(outcome.status)


def _script_arguments(script: str) -> list[str]:
    if re.fullmatch(r"python[\d.]*", os.path.basename(script)) and shutil.which(script):
        raise ValueError(f"leave out {script}: the script runs on the Python that Plait is in")
    if not os.path.exists(script):
        hint = "; to run the module of that name, add -m" if _is_module(script) else ""
        raise ValueError(f"there is no script {script}{hint}")
    if not os.access(script, os.R_OK):
        raise ValueError(f"the script {script} cannot be read")
    return ["--", script]


def _module_arguments(name: str) -> list[str]:
    if name.endswith(".py") and os.path.isfile(name):
        raise ValueError(f"{name} is a script, not a module; leave out -m")
    if not _is_module(name.partition(".")[0]):
        raise ValueError(f"there is no module {name}")
    return ["-m", name]


def _is_module(name: str) -> bool:
    """For top-level names only: to look inside a package would run its code in the launcher."""
    if not name or "." in name or os.sep in name:
        return False
    return bool(PathFinder.find_spec(name, [os.getcwd()]) or find_spec(name))
