"""Standard shapes. Each rank is a host of its own, and every link works both ways.

`latency` is in seconds, and `bandwidth` in bytes a second each way.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from plait._util.units import exact_bandwidth, exact_seconds
from plait.topology.links import MAX_RANKS, Link, both_ways, check_size, check_speed
from plait.topology.placement import Topology

LATENCY, BANDWIDTH = 1e-6, 25e9

_DOUBLE_NVLINKS = {(0, 1), (0, 4), (1, 3), (2, 3), (2, 6), (4, 5), (5, 7), (6, 7)}

_Pair = tuple[int, int]


def ring(n: int, *, latency: float = LATENCY, bandwidth: float = BANDWIDTH) -> Topology:
    """Each rank is linked to the next, and the last to the first."""
    return _shape(checked_name("ring", n), n, _grid([n], wraps=True), latency, bandwidth)


def line(n: int, *, latency: float = LATENCY, bandwidth: float = BANDWIDTH) -> Topology:
    """Each rank but the last is linked to the next."""
    return _shape(checked_name("line", n), n, _grid([n], wraps=False), latency, bandwidth)


def full(n: int, *, latency: float = LATENCY, bandwidth: float = BANDWIDTH) -> Topology:
    """Each rank is linked to every other."""
    name = checked_name("full", n)
    check_size(name, n, n * (n - 1))
    return _shape(name, n, combinations(range(n), 2), latency, bandwidth)


def switch(n: int, *, latency: float = LATENCY, bandwidth: float = BANDWIDTH) -> Topology:
    """Each rank is linked to one switch. From rank to rank takes `latency` in all."""
    name = checked_name("switch", n) + _options(latency, bandwidth)
    links = sorted(link for rank in range(n) for link in both_ways(rank, n, latency / 2, bandwidth))
    return Topology(tuple(range(n)), name=name, links=tuple(links), switches=("switch",))


def mesh(*sides: int, latency: float = LATENCY, bandwidth: float = BANDWIDTH) -> Topology:
    """A grid. In `mesh(width, height)`, the rank at (x, y) is y * width + x."""
    name = checked_name("mesh", *sides)
    return _shape(name, math.prod(sides), _grid(sides, wraps=False), latency, bandwidth, sides)


def torus(*sides: int, latency: float = LATENCY, bandwidth: float = BANDWIDTH) -> Topology:
    """A mesh that also links the two ends of every row, column and further axis."""
    name = checked_name("torus", *sides)
    return _shape(name, math.prod(sides), _grid(sides, wraps=True), latency, bandwidth, sides)


def hypercube(
    dimensions: int, *, latency: float = LATENCY, bandwidth: float = BANDWIDTH
) -> Topology:
    """Ranks are linked if their numbers differ in one bit."""
    name, most = f"hypercube:{dimensions}", MAX_RANKS.bit_length() - 1
    if not 1 <= operator.index(dimensions) <= most:
        raise ValueError(f"{name} must have 1 to {most} dimensions, for up to {MAX_RANKS} ranks")
    return _shape(name, 1 << dimensions, _grid([2] * dimensions, wraps=False), latency, bandwidth)


def dgx1(*, latency: float = LATENCY, bandwidth: float = BANDWIDTH) -> Topology:
    """The NVLinks of a DGX-1: two fully linked sets of four, and each GPU to its opposite.

    `bandwidth` is that of one NVLink. Half of the pairs have two.
    """
    pairs = ((a, b) for a, b in combinations(range(8), 2) if a // 4 == b // 4 or b == a + 4)
    single = _shape("dgx1", 8, pairs, latency, bandwidth)
    links = (
        link._replace(bandwidth=2 * bandwidth)
        if tuple(sorted(link[:2])) in _DOUBLE_NVLINKS
        else link
        for link in single.links or ()
    )
    return replace(single, links=tuple(links))


_COUNTED: dict[str, Callable[..., Topology]] = {
    shape.__name__: shape for shape in (ring, line, full, switch, hypercube)
}
_SIDED = {"mesh": mesh, "torus": torus}


def is_shape(text: str) -> bool:
    """Whether it is meant as the name of one, rightly written or not."""
    return text.strip().lower().partition(":")[0] in (*_COUNTED, *_SIDED, "dgx1")


def named(text: str, latency: float = LATENCY, bandwidth: float = BANDWIDTH) -> Topology:
    """The shape with a name such as "ring:8" or "mesh:4x4"."""
    name, speed = text.strip().lower(), {"latency": latency, "bandwidth": bandwidth}
    if name == "dgx1":
        return dgx1(**speed)
    kind, _, sizes = name.partition(":")
    if re.fullmatch(r"-?[0-9]{1,40}(x-?[0-9]{1,40})*", sizes):
        if kind in _SIDED:
            return _SIDED[kind](*map(int, sizes.split("x")), **speed)
        if kind in _COUNTED and "x" not in sizes:
            return _COUNTED[kind](int(sizes), **speed)
    raise ValueError(unknown(text))


def unknown(text: str) -> str:
    return (
        f"unknown topology {text[:80]!r}: write it like "
        "ring:8, line:8, full:8, switch:8, mesh:4x4, torus:8x8, hypercube:3 or dgx1"
    )


def hamiltonian_cycle(width: int, height: int) -> list[int]:
    """Every rank of a mesh once, from rank 0, each linked to the next and the last to the first."""
    name = checked_name("mesh", width, height)
    if min(width, height) == 1:
        raise ValueError(
            f"{name} has no Hamiltonian cycle: it is a line, whose ends are not linked. "
            f"Use ring:{width * height}, or for an all-reduce mesh_hierarchical, which needs none"
        )
    if width % 2 and height % 2:
        raise ValueError(
            f"{name} has no Hamiltonian cycle: coloured like a chessboard, a cycle alternates "
            "between black and white ranks, but with both sides odd there is one more of one "
            "colour. Use a mesh with an even side, or for an all-reduce mesh_hierarchical, "
            "which needs none"
        )
    rows = [[y * width + x for x in range(width)] for y in range(height)]
    if height % 2:
        rows = [list(column) for column in zip(*rows, strict=True)]
    # A snake through an even number of rows ends beside the first column, which is the way home.
    snake = [rank for y, row in enumerate(rows) for rank in (row[:0:-1] if y % 2 else row[1:])]
    return [0, *snake, *(row[0] for row in rows[:0:-1])]


def checked_name(kind: str, *sides: int) -> str:
    sizes = [operator.index(side) for side in sides]
    if not sizes:
        raise ValueError(f"a {kind} needs at least one side, as in {kind}(4, 4)")
    name = f"{kind}:{'x'.join(map(str, sizes))}"
    if min(sizes) < 1:
        raise ValueError(f"{name} has a size of {min(sizes)}, but sizes must be positive")
    check_size(name, math.prod(sizes), 0)
    return name


def _grid(sides: Sequence[int], wraps: bool) -> Iterator[_Pair]:
    """Each rank with the next along each axis."""
    ranks, stride = math.prod(sides), 1
    for side in (side for side in sides if side > 1):
        for rank in range(ranks):
            if rank // stride % side < side - 1:
                yield rank, rank + stride
            elif wraps:
                yield rank, rank - stride * (side - 1)
        stride *= side


def _options(latency: float, bandwidth: float) -> str:
    check_speed(latency, bandwidth)
    text = f",bandwidth={exact_bandwidth(bandwidth)}" if bandwidth != BANDWIDTH else ""
    return text + (f",latency={exact_seconds(latency)}" if latency != LATENCY else "")


def _shape(
    name: str,
    ranks: int,
    pairs: Iterable[_Pair],
    latency: float,
    bandwidth: float,
    sides: tuple[int, ...] = (),
) -> Topology:
    name += _options(latency, bandwidth)
    ends = sorted({end for a, b in pairs for end in (a * ranks + b, b * ranks + a)})
    links = tuple(Link(end // ranks, end % ranks, latency, bandwidth) for end in ends)
    return Topology(tuple(range(ranks)), name=name, links=links, sides=sides)
