"""Checks of what other ranks say at start-up, which may be any JSON."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

from plait.errors import MismatchError

LONGEST_VALUE = 4 << 20  # Bytes of JSON from one rank in one exchange.

Test = Callable[[Any], object]


def malformed(peer: int) -> MismatchError:
    return MismatchError(
        f"rank {peer} sent a malformed or oversized message during start-up. "
        "Every rank must have the same version of Plait",
        [peer],
    )


def check(values: Sequence[object], test: Test) -> None:
    """`values` has one from each rank."""
    for rank, value in enumerate(values):
        if not test(value):
            raise malformed(rank)


def record(fields: Mapping[str, Test]) -> Test:
    return lambda value: (
        isinstance(value, dict)
        and all(name in value and test(value[name]) for name, test in fields.items())
    )


def list_of(test: Test) -> Test:
    return lambda value: isinstance(value, list) and all(map(test, value))


def optional(test: Test) -> Test:
    return lambda value: value is None or test(value)


def whole(least: int, most: int) -> Test:
    return lambda value: type(value) is int and least <= value <= most


def number(least: float, most: float) -> Test:
    return lambda value: type(value) in (int, float) and least <= value <= most


def is_text(value: object) -> bool:
    return isinstance(value, str)


def matches(pattern: str) -> Test:
    return lambda value: isinstance(value, str) and re.fullmatch(pattern, value)


def are_ranks(value: object, size: int) -> TypeGuard[list[int]]:
    return bool(list_of(whole(0, size - 1))(value))


def either(*tests: Test) -> Test:
    return lambda value: any(test(value) for test in tests)


is_name = matches("[0-9a-f]{32}")
is_port = whole(0, 65535)
is_speed = either(number(1, 1e18), lambda speed: speed in (None, 0, math.inf))
is_error = record({"error": lambda text: is_text(text) and text})
