"""Ways to place a graph's vertices. A point is a complex number, with y growing downwards."""

import cmath
import math
from collections.abc import Sequence

import numpy as np

Points = dict[int, complex]
Neighbours = dict[int, set[int]]

GAP = 84.0  # Between linked vertices: room for both, and for a chunk on each direction.


def corners(points: Sequence[complex]) -> tuple[complex, complex]:
    xs, ys = [p.real for p in points], [p.imag for p in points]
    return complex(min(xs), min(ys)), complex(max(xs), max(ys))


def circle(vertices: Sequence[int], least_radius: float = 0) -> Points:
    count = len(vertices)
    radius = max(GAP / 2 / math.sin(math.pi / max(count, 2)), least_radius)
    first = -math.pi / 2 - math.pi / count * (count % 2 == 0)
    return {v: cmath.rect(radius, first + math.tau * k / count) for k, v in enumerate(vertices)}


def grid(vertices: Sequence[int], sides: Sequence[int]) -> Points:
    """The third axis recedes. Further ones repeat the whole, across and down by turns."""
    sides = [side for side in sides if side > 1]
    axes = [complex(GAP * 1.15), GAP * 1.15j]
    if len(sides) > 2:
        depth = GAP * (0.62 - 0.44j)
        axes = [complex(depth.real * (sides[2] + 0.7)), -1j * depth.imag * (sides[2] + 1), depth]
    points = [0j]
    for axis, side in enumerate(sides):
        if axis > 2:
            low, high = corners(points)
            size = high - low + GAP * (1 + 1j)
            axes.append(size.real + 22j if axis % 2 else size.imag * 1j + 26)
        points = [point + k * axes[axis] for k in range(side) for point in points]
    return dict(zip(vertices, points, strict=True))


def distances(sources: Sequence[int], neighbours: Neighbours) -> dict[int, int]:
    """In links, to each vertex that can be reached, the nearest first."""
    found, queue = dict.fromkeys(sources, 0), list(sources)
    for vertex in queue:
        for other in sorted(neighbours[vertex] - found.keys()):
            found[other] = found[vertex] + 1
            queue.append(other)
    return found


def layers(base: Points, neighbours: Neighbours, clearance: float = 0) -> Points:
    """The other vertices in rows above `base`, each over those that lead to it."""
    points, levels = dict(base), distances(list(base), neighbours)
    top = corners(list(base.values()))[0].imag - clearance
    # Those linked within their level, as CPUs are, get a row of their own under its NICs.
    rows = {
        vertex: (levels.get(vertex, math.inf), levels.get(vertex) not in map(levels.get, others))
        for vertex, others in neighbours.items()
        if vertex not in base
    }
    for level, row in enumerate(sorted(set(rows.values())), 1):
        wishes = []
        for vertex in (v for v in rows if rows[v] == row):
            below = [points[v].real for v in neighbours[vertex] if v in points] or [0.0]
            wishes.append((sum(below) / len(below), vertex))
        xs: list[float] = []
        for wish, _ in sorted(wishes):
            xs.append(max(wish, xs[-1] + GAP * 1.15) if xs else wish)
        shift = (sum(xs) - sum(wish for wish, _ in wishes)) / max(len(xs), 1)
        for x, (_, vertex) in zip(xs, sorted(wishes), strict=True):
            points[vertex] = complex(x - shift, top - level * GAP)
    return points


def springs(neighbours: Neighbours) -> Points:
    """Distances on paper as near as may be to those in links, by stress majorisation."""
    vertices, count = list(neighbours), len(neighbours)
    rows = (distances([vertex], neighbours) for vertex in vertices)
    wanted = np.array([[row.get(vertex, -1) for vertex in vertices] for row in rows], float)
    wanted[wanted < 0] = wanted.max() + 1
    weights = np.divide(1, wanted**2, out=np.zeros_like(wanted), where=wanted > 0)
    inverse = np.linalg.pinv(np.diag(weights.sum(1)) - weights)
    centring = np.eye(count) - 1 / count
    values, vectors = np.linalg.eigh(-centring @ wanted**2 @ centring / 2)
    points = (vectors[:, -1] + 1j * vectors[:, -2]) * math.sqrt(values[-1])
    points += 0.05 * np.exp(2.4j * np.arange(count))  # Parts the vertices that are alike.
    for _ in range(150):
        apart = points[:, None] - points
        points = inverse @ (weights * wanted * apart / np.maximum(abs(apart), 1e-9)).sum(1)
    points *= 1.3
    for _ in range(100):  # Stress alone lets crowded vertices overlap.
        apart = points[:, None] - points
        points += (np.maximum(0.8 - abs(apart), 0) * apart / (abs(apart) + 1e-9)).sum(1) / 3
    return {vertex: complex(point) * GAP for vertex, point in zip(vertices, points, strict=True)}
