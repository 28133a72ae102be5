"""Standard shapes. Each rank is a host of its own, and every link works both ways."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations

from plait.topology.links import Link
from plait.topology.placement import Topology

_MOST_RANKS = 4096
_LATENCY, _BANDWIDTH = 1e-6, 25e9

_Link = tuple[int, int]


def ring(n: int) -> Topology:
    """Each rank is linked to the next, and the last to the first."""
    name = _checked_name("ring", n)
    return _shape(name, n, _grid([n], wraps=True))


def line(n: int) -> Topology:
    """Each rank but the last is linked to the next."""
    name = _checked_name("line", n)
    return _shape(name, n, _grid([n], wraps=False))


def full(n: int) -> Topology:
    """Each rank is linked to every other."""
    return _shape(_checked_name("full", n), n, combinations(range(n), 2))


def mesh(*sides: int) -> Topology:
    """A grid. In `mesh(width, height)`, the rank at (x, y) is y * width + x."""
    name = _checked_name("mesh", *sides)
    return _shape(name, math.prod(sides), _grid(sides, wraps=False), sides)


def torus(*sides: int) -> Topology:
    """A mesh that also links the two ends of every row, column and further axis."""
    name = _checked_name("torus", *sides)
    return _shape(name, math.prod(sides), _grid(sides, wraps=True), sides)


def hypercube(dimensions: int) -> Topology:
    """Ranks are linked if their numbers differ in one bit."""
    name, most = f"hypercube:{dimensions}", _MOST_RANKS.bit_length() - 1
    if not 1 <= operator.index(dimensions) <= most:
        raise ValueError(f"{name} must have 1 to {most} dimensions, for up to {_MOST_RANKS} ranks")
    return _shape(name, 1 << dimensions, _grid([2] * dimensions, wraps=False))


def dgx1() -> Topology:
    """The NVLinks of a DGX-1: two fully linked sets of four, and each GPU to its opposite."""
    pairs = combinations(range(8), 2)
    return _shape("dgx1", 8, ((a, b) for a, b in pairs if a // 4 == b // 4 or b == a + 4))


_COUNTED: dict[str, Callable[[int], Topology]] = {
    "ring": ring,
    "line": line,
    "full": full,
    "hypercube": hypercube,
}
_SIDED = {"mesh": mesh, "torus": torus}


def parse(text: str) -> Topology:
    """The shape with a name such as "ring:8" or "mesh:4x4"."""
    name = text.strip().lower()
    if name == "dgx1":
        return dgx1()
    kind, _, sizes = name.partition(":")
    if re.fullmatch(r"-?[0-9]+(x-?[0-9]+)*", sizes):
        if kind in _SIDED:
            return _SIDED[kind](*map(int, sizes.split("x")))
        if kind in _COUNTED and "x" not in sizes:
            return _COUNTED[kind](int(sizes))
    raise ValueError(
        f"unknown topology {text!r}: write it like "
        "ring:8, line:8, full:8, mesh:4x4, torus:8x8, hypercube:3 or dgx1"
    )


def hamiltonian_cycle(width: int, height: int) -> list[int]:
    """Every rank of a mesh once, from rank 0, each linked to the next and the last to the first."""
    name = _checked_name("mesh", width, height)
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


def _checked_name(kind: str, *sides: int) -> str:
    sizes = [operator.index(side) for side in sides]
    if not sizes:
        raise ValueError(f"a {kind} needs at least one side, as in {kind}(4, 4)")
    name = f"{kind}:{'x'.join(map(str, sizes))}"
    if min(sizes) < 1:
        raise ValueError(f"{name} has a size of {min(sizes)}, but sizes must be positive")
    if math.prod(sizes) > _MOST_RANKS:
        raise ValueError(f"{name} has too many ranks: a shape may have up to {_MOST_RANKS}")
    return name


def _grid(sides: Sequence[int], wraps: bool) -> Iterator[_Link]:
    """Each rank with the next along each axis."""
    ranks, stride = math.prod(sides), 1
    for side in (side for side in sides if side > 1):
        for rank in range(ranks):
            if rank // stride % side < side - 1:
                yield rank, rank + stride
            elif wraps:
                yield rank, rank - stride * (side - 1)
        stride *= side


def _shape(name: str, ranks: int, pairs: Iterable[_Link], sides: tuple[int, ...] = ()) -> Topology:
    ends = sorted({link for a, b in pairs for link in ((a, b), (b, a))})
    links = tuple(Link(*pair, _LATENCY, _BANDWIDTH) for pair in ends)
    return Topology(tuple(range(ranks)), name=name, links=links, sides=sides)
