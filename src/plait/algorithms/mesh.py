"""Algorithms for a 2D mesh. They also run on a torus, whose wrap-around links they leave idle."""

from plait.algorithms.ring import (
    Path,
    inputs,
    one_way,
    pass_along,
    share_input,
    sum_along,
    two_ways,
)
from plait.language import OUTPUT, Algorithm, AllGather, AllReduce, Program, algorithm
from plait.topology import Topology, hamiltonian_cycle


def _sides(p: Program) -> tuple[int, int]:
    if len(p.topology.sides) != 2:
        collective = p.collective.name
        height = max(h for h in range(1, p.size + 1) if p.size % h == 0 and h * h <= p.size)
        raise ValueError(
            f"{p.name} needs a 2D mesh or torus, not {p.topology}. "
            "Compile it for one, and pass the schedule:\n"
            f"  mesh = plait.topology.mesh({p.size // height}, {height})\n"
            f'  schedule = plait.compile(plait.algorithms.get("{collective}", "{p.name}"), mesh)\n'
            f"  comm.{collective}(x, algorithm=schedule)"
        )
    width, height = p.topology.sides
    return width, height


def _to_both_ends(line: range, rank: int) -> list[Path]:
    """The shorter path comes first, since its sum arrives first."""
    at = line.index(rank)
    return sorted([line[:at][::-1], line[at + 1 :]], key=len)


@algorithm(AllGather)
def mesh_ring(p: Program) -> None:
    """Each input goes once around a cycle through the whole mesh."""
    cycle = hamiltonian_cycle(*_sides(p))
    for owner in p.ranks:
        share_input(p, owner, one_way(cycle, owner))


@algorithm(AllGather)
def mesh_two_way_ring(p: Program) -> None:
    """Each input goes halfway around a cycle through the whole mesh, in both directions."""
    cycle = hamiltonian_cycle(*_sides(p))
    for owner in p.ranks:
        share_input(p, owner, two_ways(cycle, owner))


@algorithm(AllReduce)
def mesh_hierarchical(p: Program) -> None:
    """A reduce-scatter along rows, an all-reduce along columns, and an all-gather along rows."""
    width, _ = _sides(p)
    if width == 1:  # One column is numbered like one row, and as that it needs no copies.
        width = p.size
    for owner in p.ranks:
        column = p.ranks[owner % width :: width]
        rows = [p.ranks[first : first + width] for first in p.ranks[::width]]
        across = {rank: _to_both_ends(row, rank) for rank, row in zip(column, rows, strict=True)}
        up_and_down = _to_both_ends(column, owner)
        shares, sums = inputs(p, owner), {rank: p.chunk(rank, OUTPUT, owner) for rank in column}

        for rank in column:
            sum_along(across[rank], shares, owner, into=sums[rank])
        total = sum_along(up_and_down, sums, owner, into=sums[owner])
        pass_along(up_and_down, total, owner)
        for rank in column:
            pass_along(across[rank], sums[rank], owner)


ALGORITHMS = (mesh_hierarchical, mesh_ring, mesh_two_way_ring)
_NEED_A_CYCLE = (mesh_ring, mesh_two_way_ring)


def algorithms_for(topology: Topology) -> tuple[Algorithm, ...]:
    """Those of this family that can be compiled for it."""
    if len(topology.sides) != 2:
        return ()
    try:
        hamiltonian_cycle(*topology.sides)
    except ValueError:
        return tuple(each for each in ALGORITHMS if each not in _NEED_A_CYCLE)
    return ALGORITHMS
