"""Each program that a page shows whole prints what the page says."""

import re
from pathlib import Path

import pytest

from tests.multiprocess.manual.test_tutorial import follow

DOCS = Path(__file__).parents[3] / "docs"

# A file, whose first line is its name, and then a command with its output.
EXAMPLE = re.compile(r"```python\n(# (\S+\.py)\n[^`]*)```\n\n```console\n\$ (.*)\n([^`]*)```")


def examples():
    for page in sorted(DOCS.rglob("*.md")):
        if page.stem != "tutorial":  # Its files depend on each other.
            for source, name, command, shown in EXAMPLE.findall(page.read_text("utf-8")):
                marks = [pytest.mark.slow] if "import torch" in source else []
                yield pytest.param(name, source, command, shown, id=name, marks=marks)


@pytest.mark.parametrize(("name", "source", "command", "shown"), list(examples()))
def test_an_example_prints_what_its_page_shows(shell, name, source, command, shown):
    if "import torch" in source:
        pytest.importorskip("torch")
    (shell.folder / name).write_text(source)
    follow(shell, command, shown)


def test_examples_are_found():
    assert list(examples())
