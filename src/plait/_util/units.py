"""Quantities as people read and write them."""

import math
import re
from collections.abc import Callable, Iterator

_QUANTITY = re.compile(
    r"([0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40})(?:[eE]([-+]?[0-9]{1,3}))?\s*(.*)"
)
_TIME_POWERS = {"s": 0, "ms": -3, "us": -6, "ns": -9}
_RATE_POWERS = {"T": 12, "G": 9, "M": 6, "k": 3, "": 0}
# Only its case tells B from b, so it counts only where the letters around it show care for case.
_RATE = re.compile(r"([kKMGT]i?|)([Bb])(?:/s|ps)|(?i:([kmgt]i?|)(?:(bit)s?(?:/s)?|bytes?/s))", re.A)


def _scaled(value: float, units: tuple[str, ...], step: int) -> str:
    for unit in units[:-1]:
        if abs(value) < min(step, 999.95):
            return f"{value:.4g} {unit}"
        value /= step
    return f"{value:.4g} {units[-1]}"


def bytes_text(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "KiB", "MiB", "GiB", "TiB"), 1024)


def seconds_text(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s"), 1000)


def bandwidth_text(bytes_a_second: float) -> str:
    return _scaled(bytes_a_second, ("B/s", "kB/s", "MB/s", "GB/s", "TB/s"), 1000)


def parse_seconds(text: str) -> float:
    """From a text such as "2us" or "0.5 ms"."""
    digits, power, unit = _split(text)
    unit = re.sub("[\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}]", "u", unit).lower()
    if not digits or unit not in _TIME_POWERS:
        raise ValueError(
            f"{text[:40]!r} is not a time: write a number and ns, us, ms or s, as in 2us"
        )
    return float(f"{digits}e{power + _TIME_POWERS[unit]}")


def parse_bandwidth(text: str) -> float:
    """Bytes a second, from a text such as "25GB/s", "200 Gbit/s", "200Gbps" or "unlimited"."""
    if text.strip().lower() == "unlimited":
        return math.inf
    digits, power, unit = _split(text)
    if not (match := _RATE.fullmatch(unit)):
        vague = re.fullmatch("(?i)([kmgt]?i?b(/s|ps)?)?", unit) and digits
        problem = "could be in bytes or in bits" if vague else "is not a bandwidth"
        raise ValueError(
            f"{text[:40]!r} {problem}: write it like 25GB/s for bytes, or 200Gbit/s for bits"
        )
    prefix = (match[1] or match[3] or "").upper().replace("K", "k")
    scale = _RATE_POWERS[prefix[:1]]
    if prefix.endswith("I"):
        value = math.ldexp(1, scale // 3 * 10) * float(f"{digits}e{power}")
    else:
        value = float(f"{digits}e{power + scale}")
    return value / 8 if match[2] == "b" or match[4] else value


def exact_seconds(seconds: float) -> str:
    """A short text from which `parse_seconds` gives the same number."""
    units = {unit: 10.0**power for unit, power in _TIME_POWERS.items()}
    return next(_exact(seconds, units, parse_seconds), f"{abs(float(seconds))!r}s")


def exact_bandwidth(bandwidth: float) -> str:
    """The same for `parse_bandwidth`. It is in bits if that takes fewer digits."""
    if bandwidth == math.inf:
        return "unlimited"
    texts: list[str] = []
    for unit, size in (("B/s", 1), ("bit/s", 1 / 8)):
        units = {prefix + unit: size * 10.0**power for prefix, power in _RATE_POWERS.items()}
        texts += _exact(bandwidth, units, parse_bandwidth)
    return min(texts, key=lambda text: len(_split(text)[0]), default=f"{float(bandwidth)!r}B/s")


def _split(text: str) -> tuple[str, int, str]:
    """Digits, a power of ten and a unit. Kept apart, they can be scaled with a single rounding."""
    match = _QUANTITY.fullmatch(text.strip())
    return (match[1], int(match[2] or 0), match[3]) if match else ("", 0, "?")


def _exact(value: float, units: dict[str, float], parse: Callable[[str], float]) -> Iterator[str]:
    for unit, size in units.items():
        if 1 <= value / size < 1000 and parse(text := f"{value / size:.12g}{unit}") == value:
            yield text
