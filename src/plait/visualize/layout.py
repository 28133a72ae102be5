"""Choose an arrangement for a topology. It goes by the links, since a file may have any name."""

import math
from collections.abc import Collection, Sequence
from itertools import combinations
from typing import NamedTuple

from plait.topology import Topology, mesh, torus
from plait.visualize.arrangements import (
    GAP,
    Neighbours,
    Points,
    circle,
    corners,
    distances,
    grid,
    layers,
    springs,
)

_LONGEST_ROW = 24  # Of ranks under a tree of switches.
_MOSTLY = 0.75  # A shape keeps its arrangement with so many of its links, as some may have failed.

_Pairs = set[tuple[int, int]]


class Layout(NamedTuple):
    points: Points
    hosts: list[list[int]]  # The vertices of each, if they are drawn apart.


def lay_out(topology: Topology) -> Layout:
    neighbours: Neighbours = {vertex: set() for vertex in range(topology.vertices)}
    for link in topology.links or ():
        neighbours[link.source].add(link.target)
        neighbours[link.target].add(link.source)
    if 1 < len(topology.members) < topology.ranks:
        return _cluster(topology, neighbours)
    return Layout(_machine(range(topology.ranks), neighbours, topology.sides), [])


def _among(vertices: Collection[int], neighbours: Neighbours) -> Neighbours:
    return {vertex: neighbours[vertex].intersection(vertices) for vertex in vertices}


def _cluster(topology: Topology, neighbours: Neighbours) -> Layout:
    """Two rows of hosts, clockwise, which face the switches that they share."""
    hosts = [sorted(ranks) for ranks in topology.members]
    reaches = [distances(ranks, neighbours) for ranks in hosts]
    shared: list[int] = []
    for switch in range(topology.ranks, len(neighbours)):
        away = [reach.get(switch, math.inf) for reach in reaches]
        (hosts[away.index(min(away))] if away.count(min(away)) == 1 else shared).append(switch)
    is_wide = topology.ranks > _LONGEST_ROW and topology.most_per_host > 4
    drawn = [
        _machine(sorted(ranks), _among(host, neighbours), topology.sides, is_wide)
        for ranks, host in zip(topology.members, hosts, strict=True)
    ]
    for ranks, each in zip(topology.members, drawn, strict=True):
        if len(each) > len(ranks) and not neighbours[ranks[0]].isdisjoint(shared):
            each.update({vertex: point.conjugate() for vertex, point in each.items()})
    spans = [corners(list(each.values())) for each in drawn]
    pitch = max((high - low).real for low, high in spans) + GAP * 1.7
    columns, points = (len(hosts) + 1) // 2, {}
    aisle = GAP * max(1.1 if shared else 0.8, columns * pitch / 1000)
    for number, (each, (low, high)) in enumerate(zip(drawn, spans, strict=True)):
        row, column = divmod(number, columns)
        for vertex, point in each.items():
            x = (
                point.real
                - (low + high).real / 2
                + (column - (columns - 1) / 2) * (-pitch if row else pitch)
            )
            y = point.imag - low.imag + aisle
            points[vertex] = complex(x, y if row else -y)
    step = max(GAP * 1.3, columns * pitch / (len(shared) + 1))
    points |= {v: complex((k - (len(shared) - 1) / 2) * step) for k, v in enumerate(shared)}
    return Layout(points, hosts)


def _machine(
    ranks: Sequence[int], neighbours: Neighbours, sides: Sequence[int], likes_stars: bool = True
) -> Points:
    switches, direct = sorted(neighbours.keys() - ranks), _among(ranks, neighbours)
    if not switches:
        return _shape(ranks, direct, sides)
    if len(switches) <= 2 and any(direct.values()):
        return layers(_shape(ranks, direct, sides), neighbours)
    if likes_stars and len(switches) <= 2 and neighbours[switches[0]] == set(ranks):
        return layers(circle(ranks, GAP * 1.5) | {switches[0]: 0j}, neighbours)
    if len(ranks) > _LONGEST_ROW:
        return springs(neighbours)
    # Switches that join all ranks, as NVSwitches do, go under them and leave the tree above.
    hubs = [v for v in switches if neighbours[v] == set(ranks)]
    hubs = hubs if len(hubs) < len(switches) else hubs[:-1]
    tree = _among([v for v in neighbours if v not in hubs], neighbours)
    row = {rank: complex(k * GAP * 1.15) for k, rank in enumerate(_by_branch(ranks, tree))}
    under = layers(row, _among([*ranks, *hubs], neighbours))
    above = layers(row, tree, clearance=GAP * any(direct.values()))
    return {vertex: point.conjugate() for vertex, point in under.items()} | above


def _by_branch(ranks: Sequence[int], tree: Neighbours) -> list[int]:
    """Each rank is followed by the nearest through switches, so that branches do not cross."""
    upwards = {v: others - set(ranks) if v in ranks else others for v, others in tree.items()}
    order, rest = [ranks[0]], list(ranks[1:])
    while rest:
        away = distances(order[-1:], upwards)
        order.append(min(rest, key=lambda rank: away.get(rank, math.inf)))
        rest.remove(order[-1])
    return order


def _pairs(shape: Topology) -> _Pairs:
    return {(link.source, link.target) for link in shape.links or () if link.source < link.target}


def _shape(ranks: Sequence[int], neighbours: Neighbours, sides: Sequence[int]) -> Points:
    count = len(ranks)
    pairs = {(a, b) for a, b in combinations(range(count), 2) if ranks[b] in neighbours[ranks[a]]}
    if sum(side > 1 for side in sides) > 1 and math.prod(sides) == count:
        return grid(ranks, sides)
    if count < 3 or (count <= 16 and pairs == _pairs(mesh(count))):
        return grid(ranks, [count])
    if pairs <= _pairs(torus(count)):
        return circle(ranks, GAP * 0.8)
    if quads := _quads(count, pairs):
        return grid([ranks[k] for k in quads], [4, 2])
    if guess := _sides(count, pairs):
        return grid(ranks, guess)
    if len(pairs) >= count * (count - 1) / 4:
        return circle(ranks, GAP * count**0.5 * 0.6)
    return springs(neighbours)


def _quads(count: int, pairs: _Pairs) -> list[int] | None:
    """As in a DGX-1: two sets of four, and a link from each rank to its opposite in the other."""
    across = sorted((a, b) for a, b in pairs if a < 4 <= b)
    if count != 8 or len(pairs) < 15 or [a for a, _ in across] != [0, 1, 2, 3]:
        return None
    far = [b for _, b in across]
    return [0, 1, far[1], far[0], 3, 2, far[2], far[3]] if len(set(far)) == 4 else None


def _sides(count: int, pairs: _Pairs) -> list[int] | None:
    """Of a hypercube, mesh or torus that does not state them."""
    guesses = [[2] * (count.bit_length() - 1)] if count.bit_count() == 1 else []
    guesses += [[width, count // width] for width in range(2, count) if count % width == 0]
    for sides in guesses:
        inner = _pairs(mesh(*sides))
        if len(pairs & inner) >= _MOSTLY * len(inner) and pairs <= _pairs(torus(*sides)):
            return sides
    return None
