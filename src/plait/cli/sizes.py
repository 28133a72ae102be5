"""Sizes as people type them."""

import re
from fractions import Fraction

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])I?)?B?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """Bytes. As in nccl-tests every prefix is binary: 4M, 4MB and 4MiB are the same."""
    if match := _SIZE.fullmatch(text.strip()):
        power = "KMGT".index(match[2].upper()) + 1 if match[2] else 0
        size: Fraction = Fraction(match[1]) * 1024**power
        if power or size.denominator == 1:
            return int(size)
    raise ValueError(f"{text!r} is not a size: write one such as 4096, 256KiB or 4M")


def size_name(nbytes: int) -> str:
    """In the largest unit that divides it."""
    power = next(
        power for power in (3, 2, 1, 0) if (nbytes % 1024**power == 0 and nbytes) or not power
    )
    return f"{nbytes >> 10 * power} {('B', 'KiB', 'MiB', 'GiB')[power]}"
