"""Mistakes that several commands answer alike, and their help."""

import pytest
from typer.testing import CliRunner

import plait
from plait.cli import app


@pytest.mark.parametrize(
    "command",
    [
        "check star.py",
        "simulate star.py --topology ring:4",
        "show star.py -o star.html",
        "bench all_reduce --ranks 2 --algorithm star.py",
        "explain all_reduce --ranks 2 --bytes 1K --algorithm star.py",
    ],
)
def test_a_script_in_place_of_a_schedule(capfd, command):
    assert CliRunner().invoke(app, command).exit_code == 2
    assert "plait compile star.py > star.xml" in capfd.readouterr().err


def test_a_file_in_the_setting_for_other_ranks_gets_one_line(shell):
    ring = plait.algorithms.get("all_reduce", "ring").trace(4)
    (shell.folder / "ring.xml").write_text(plait.to_xml(ring))
    result = shell.run("bench", "all_reduce", "--ranks", 2, env={"PLAIT_ALGORITHM": "ring.xml"})
    assert (result.returncode, result.stdout) == (2, b"")
    [line] = result.stderr.splitlines()
    assert b"on 4 ranks" in line


def test_a_misspelt_setting_gets_one_line(shell):
    result = shell.run("bench", "reduce", "--ranks", 2, "-e", 8, env={"PLAIT_TIMOUT": "3"})
    assert result.returncode == 0
    assert (
        result.stderr == b"warning: PLAIT_TIMOUT is not a setting. The nearest is PLAIT_TIMEOUT\n"
    )


@pytest.mark.parametrize("command", ["run", "compile", "simulate", "tune"])
def test_a_usage_line_marks_a_list_once(command):
    result = CliRunner().invoke(app, [command, "--help"])
    [usage] = [line for line in result.stdout.splitlines() if "Usage:" in line]
    assert usage.count("...") <= 1
