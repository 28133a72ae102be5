"""For commands that take `--ranks`: run the command again, as each rank of a local job."""

import os
import sys
from dataclasses import fields
from typing import NoReturn

import typer

from plait.cli.exits import exit_on_signals, fail


def run_on_local_ranks(arguments: list[str], ranks: int) -> NoReturn:
    from plait.runtime.launcher import launch
    from plait.settings import Settings, read_settings

    read_settings()  # Or each rank would print the same complaint.
    known = {f"PLAIT_{setting.name.upper()}" for setting in fields(Settings)}
    for name in {name for name in os.environ if name.startswith("PLAIT_")} - known:
        del os.environ[name]  # Or each would repeat the warning.
    exit_on_signals()
    # With -P, a file such as `numpy.py` in the current directory doesn't replace the real one.
    outcome = launch([sys.executable, "-P", "-m", "plait", *arguments], ranks, label=False)
    if outcome.failures and outcome.failures[0].returncode < 0:  # It had no time to say why.
        fail(outcome.failures[0], outcome.status)
    raise typer.Exit(outcome.status)
