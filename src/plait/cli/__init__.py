"""The `plait` command, one file for each of its commands.

Every command pays for what any of these files imports, so they import NumPy, the compiler and the
engine inside their functions.
"""

from typing import Annotated

import typer

from plait.cli.bench import bench
from plait.cli.check import check
from plait.cli.compile import CompileCommand, compile
from plait.cli.exits import plain_warnings
from plait.cli.explain import explain
from plait.cli.optimize import optimize
from plait.cli.run import RunCommand, run
from plait.cli.show import show
from plait.cli.simulate import simulate
from plait.cli.status import status
from plait.cli.synthesize import synthesize
from plait.cli.topo import topo
from plait.cli.tune import tune

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=RunCommand)(run)
app.command(cls=CompileCommand)(compile)
app.command()(check)
app.command()(simulate)
app.command()(show)
app.command()(synthesize)
app.command()(optimize)
app.command()(bench)
app.command()(explain)
app.command()(status)
app.command()(topo)
app.command()(tune)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"plait {version('plait')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Plait: a compiler and runtime for collective communication."""


def main() -> None:
    plain_warnings()
    app(prog_name="plait")
