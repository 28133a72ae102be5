"""From a file's bytes to text, whatever its encoding."""

import io
import json
from typing import BinaryIO


def read_text(file: BinaryIO, source: str, most_bytes: int) -> tuple[str, str]:
    """The text, and its encoding."""
    data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise ValueError(f"{source} is longer than the limit of {most_bytes >> 20} MiB")
    encoding = json.detect_encoding(data)  # Its rules are for any text that starts in ASCII.
    return io.TextIOWrapper(io.BytesIO(data), encoding, errors="replace").read(), encoding


def line_at(text: str, position: int) -> int:
    return 1 + text.count("\n", 0, position)
