"""Rewrite the table of docs/reference/settings.md from `Settings`."""

import re
from dataclasses import fields
from pathlib import Path

from plait.settings import Settings

PAGE = Path(__file__).parent / "reference/settings.md"


def table() -> str:
    rows = ["| Variable | Values | Meaning |", "| --- | --- | --- |"]
    for setting in fields(Settings):
        facts = setting.metadata
        meaning = facts["meaning"] + (" All ranks must agree." if facts["agreed"] else "")
        rows.append(f"| `PLAIT_{setting.name.upper()}` | {facts['values']} | {meaning} |")
    return "\n".join(rows) + "\n"


def page() -> str:
    return re.sub(r"(?m)(^\|.*\n)+", lambda _: table(), PAGE.read_text("utf-8"), count=1)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
