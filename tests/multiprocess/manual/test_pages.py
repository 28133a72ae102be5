"""Commands whose output a page of the manual shows."""

import re
import sys
from pathlib import Path

import pytest

from tests.multiprocess.manual.test_tutorial import follow

DOCS = Path(__file__).parents[3] / "docs"
GUIDES = DOCS / "guides"


@pytest.mark.parametrize("page", ["simulator", "synthesis"])
def test_a_page_shows_what_its_command_prints(shell, page):
    if page == "synthesis":
        pytest.importorskip("ortools")
    text = (GUIDES / f"{page}.md").read_text("utf-8")
    follow(shell, *re.search(r"```console\n\$ (.*?)\n(.*?)```", text, re.DOTALL).groups())


def test_the_figure_is_what_its_command_draws(shell):
    text = (GUIDES / "pictures.md").read_text("utf-8")
    follow(shell, re.search(r"This is `(.*?)`", text)[1], "")
    assert (shell.folder / "pictures.svg").read_bytes() == (GUIDES / "pictures.svg").read_bytes()


def test_the_program_that_draws_a_page_runs_by_itself(shell):
    source = re.search(
        r"```python\n(.*?)```", (GUIDES / "pictures.md").read_text("utf-8"), re.DOTALL
    )
    assert shell.run("-c", source[1], program=[sys.executable]).returncode == 0
    assert (shell.folder / "ring.html").exists()


def test_the_page_shows_what_explain_prints_but_for_the_times(shell):
    text = (DOCS / "reference/command-line.md").read_text("utf-8")
    command, shown = re.search(r"\$ (plait explain .*?)\n(.*?)```", text, re.DOTALL).groups()
    follow(shell, command, re.sub(r" +[\d.]+ us", "... us", shown))
