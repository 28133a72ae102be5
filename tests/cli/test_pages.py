"""Commands whose output a page of the manual shows."""

import re
from pathlib import Path

import pytest

from .test_tutorial import follow


@pytest.mark.parametrize("page", ["simulator", "synthesis"])
def test_a_page_shows_what_its_command_prints(shell, page):
    if page == "synthesis":
        pytest.importorskip("ortools")
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text("utf-8")
    follow(shell, *re.search(r"```console\n\$ (.*?)\n(.*?)```", text, re.DOTALL).groups())
