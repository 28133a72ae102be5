"""The generated reference pages say what the source does."""

import inspect
import runpy
from pathlib import Path

import plait

DOCS = Path(__file__).parents[3] / "docs"
PAGE = (DOCS / "reference/api.md").read_text("utf-8")


def test_the_page_is_current():
    page = runpy.run_path(str(DOCS / "generate_api.py"))["page"]
    assert page() == PAGE, "run `python docs/generate_api.py`"


def test_the_page_has_every_public_name():
    assert not [name for name in plait.__all__ if f"# plait.{name}\n" not in PAGE]
    methods = [name for name, _ in inspect.getmembers(plait.Communicator, callable)]
    assert not [name for name in methods if name[0] != "_" and f"Communicator.{name}(" not in PAGE]


def test_the_table_of_settings_is_current():
    page = runpy.run_path(str(DOCS / "generate_settings.py"))["page"]
    found = (DOCS / "reference/settings.md").read_text("utf-8")
    assert page() == found, "run `python docs/generate_settings.py`"
    assert "| `PLAIT_TIMEOUT` |" in found
