"""The courses of links between placed vertices."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from plait.topology import Link

Curve = list[complex]
_Points = NDArray[np.complex128]

_APART = 3.5  # Each direction keeps so far to its right.
_BENDS = (30, 46, 62, 80, 100, 124, 150, 180)
_MAX_TO_BEND = 2500  # Among more links, no single one can be followed anyway.


def trace(links: Sequence[Link], points: list[complex], halves: list[complex]) -> list[Curve]:
    """A link bends around the vertices in its way. `halves` are their half widths and heights."""
    centres, sizes = np.array(points), np.array(halves)
    pairs = {(min(link[:2]), max(link[:2])) for link in links}
    courses: dict[tuple[int, int], _Points] = {}
    crests = [complex("inf")]
    for a, b in sorted(pairs, key=lambda pair: (abs(points[pair[0]] - points[pair[1]]), pair)):
        others = np.delete(centres, [a, b]), np.delete(sizes, [a, b]) + 7 + 7j
        course = _arc(points[a], points[b], 0)
        if len(links) <= _MAX_TO_BEND and _inside(course, *others).any():
            course = _detour(points[a], points[b], others, complex(centres.mean()), crests)
        courses[a, b] = course

    curves, seen = [], Counter[tuple[int, int]]()
    for a, b, *_ in links:
        course = courses[a, b] if a <= b else courses[b, a][::-1]
        heading = np.gradient(course)
        course = course + 1j * heading / (abs(heading) + 1e-9) * _APART * (1 + 2 * seen[a, b])
        seen[a, b] += 1
        clear = course[~_inside(course, centres[[a, b]], sizes[[a, b]] + 1 + 1j)]
        course = clear if len(clear) > 1 else course
        is_straight = abs(np.diff(course)).sum() - abs(course[-1] - course[0]) < 0.01
        kept = np.linspace(0, len(course) - 1, 2 if is_straight else 24).round().astype(int)
        curves.append([complex(point) for point in course[kept]])
    return curves


def _detour(
    a: complex, b: complex, others: tuple[_Points, _Points], centre: complex, crests: list[complex]
) -> _Points:
    """The least bend that is clear of vertices and of other bends' `crests`, outwards if it can."""
    outwards = 1 if (((a + b) / 2 - centre) / (b - a)).imag > 1e-6 else -1
    tries = []
    for bend in (sign * size for size in _BENDS for sign in (outwards, -outwards)):
        course = _arc(a, b, bend)
        hits = _inside(course, *others).sum() + (abs(course[::3, None] - crests).min() < 8)
        tries.append((hits, course))
        if not hits:
            break
    course = min(tries, key=lambda each: each[0])[1]
    crests.append(course[len(course) // 2])
    return course


def _arc(a: complex, b: complex, bend: float) -> _Points:
    """A cubic that turns early and then runs flat, so that it can pass a whole row closely."""
    length = abs(b - a) or 1
    t = np.linspace(0, 1, int(length / 3) + 4)
    lead, side = (b - a) * (min(0.25, 30 / length) if bend else 1 / 3), 1j * (b - a) / length * bend
    near, far = a + lead + side, b - lead + side
    return np.asarray(a * (1 - t) ** 3 + 3 * t * (1 - t) * (near * (1 - t) + far * t) + b * t**3)


def _inside(course: _Points, centres: _Points, halves: _Points) -> NDArray[np.bool_]:
    apart = course[:, None] - centres
    return np.asarray((np.hypot(apart.real / halves.real, apart.imag / halves.imag) < 1).any(1))


def beginning(curve: Curve, share: float) -> Curve:
    """So much of its length."""
    left, kept = share * sum(abs(b - a) for a, b in pairwise(curve)), curve[:1]
    for a, b in pairwise(curve):
        if abs(b - a) > left:
            return [*kept, a + (b - a) * left / abs(b - a)]
        left -= abs(b - a)
        kept.append(b)
    return kept
