"""The engine's constants are those that Python defines."""

import runpy
from pathlib import Path

NATIVE = Path(__file__).parents[3] / "native"


def test_the_header_is_current():
    header = runpy.run_path(str(NATIVE / "generate_constants.py"))["header"]
    found = (NATIVE / "constants.h").read_text("utf-8")
    assert header() == found, "run `python native/generate_constants.py`"
