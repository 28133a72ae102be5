"""MSCCLang's topologies: a matrix of link bandwidths, and switches that several links share."""

import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real

from plait.formats.topologies.smi import read_table
from plait.topology import Topology as Shape
from plait.topology import hamiltonian_cycle, shapes

__all__ = [
    "Topology",
    "amd4",
    "amd8",
    "binarize_topology",
    "dgx1",
    "dgx_a100",
    "distributed_fully_connected",
    "distributed_hub_and_spoke",
    "fully_connected",
    "hamiltonian_cycle",
    "hub_and_spoke",
    "line",
    "mesh",
    "nvlink_only",
    "reverse_topology",
    "ring",
    "star",
    "torus",
]

# Senders, receivers, the bandwidth that all links from the former to the latter share, and a name.
Switch = tuple[list[int], list[int], float, str]

_SMI_SECONDS = 60


class Topology:
    """`links[dst][src]` is the bandwidth from one rank to another, and 0 where there is no link."""

    def __init__(
        self, name: str, links: Iterable[Iterable[float]], switches: Iterable[Switch] = ()
    ) -> None:
        self.name = name
        self.switches = list(switches)
        try:
            self.links = [list(row) for row in links]
        except TypeError:
            raise ValueError(f"the links of {name} must be a list of rows of bandwidths") from None
        self._check()

    def link(self, src: int, dst: int) -> float:
        return self.links[dst][src]

    def num_nodes(self) -> int:
        return len(self.links)

    def nodes(self) -> range:
        return range(self.num_nodes())

    def sources(self, dst: int) -> Iterator[int]:
        return (src for src in self.nodes() if self.link(src, dst))

    def destinations(self, src: int) -> Iterator[int]:
        return (dst for dst in self.nodes() if self.link(src, dst))

    def bandwidth_constraints(self) -> Iterator[Switch]:
        """Each link as a switch of its own, and then the switches."""
        for dst in self.nodes():
            for src in self.sources(dst):
                yield [src], [dst], self.link(src, dst), f"{src}→{dst}"
        yield from self.switches

    def __repr__(self) -> str:
        return f"<topology {self.name}>"

    def _check(self) -> None:
        if not self.links:
            raise ValueError(f"{self.name} needs at least one rank, but its links have no rows")
        for dst, row in enumerate(self.links):
            if len(row) != len(self.links):
                raise ValueError(
                    f"the links of {self.name} must be a square matrix, "
                    f"but row {dst} of {len(self.links)} has length {len(row)}"
                )
            # Asking each entry whether it is Real is slow. The sum shows a NaN.
            if {*map(type, row)} <= {int, float} and min(row) >= 0 and sum(row) >= 0:
                continue
            if wrong := [each for each in row if not (isinstance(each, Real) and each >= 0)]:
                raise ValueError(
                    f"row {dst} of the links of {self.name} has {wrong[0]!r}, "
                    "but a bandwidth is a positive number, or 0 for no link"
                )
        for senders, receivers, bandwidth, name in self.switches:
            if not bandwidth > 0:
                raise ValueError(f"switch {name} needs a positive bandwidth, not {bandwidth}")
            if strangers := {*senders, *receivers}.difference(self.nodes()):
                raise ValueError(
                    f"switch {name} has rank {min(strangers)}, but {self.name} has not"
                )


def fully_connected(num_nodes: int) -> Topology:
    return Topology(f"FullyConnected(n={num_nodes})", _all_pairs(num_nodes))


def ring(num_nodes: int) -> Topology:
    return _from_shape(f"Ring(n={num_nodes})", shapes.ring(num_nodes))


def line(num_nodes: int) -> Topology:
    return _from_shape(f"Line(n={num_nodes})", shapes.line(num_nodes))


def mesh(width: int, height: int) -> Topology:
    """A grid, in which the rank at (x, y) is y * width + x."""
    return _from_shape(f"Mesh(width={width},height={height})", shapes.mesh(width, height))


def torus(width: int, height: int) -> Topology:
    """A mesh that also links the two ends of every row and column."""
    return _from_shape(f"Torus(width={width},height={height})", shapes.torus(width, height))


def star(num_nodes: int, non_blocking: bool = True) -> Topology:
    """Rank 0 is linked to all others. Unless `non_blocking`, those links share one's bandwidth."""
    hub, *points = _all_pairs(num_nodes)
    links = [hub, *([1] + [0] * len(points) for _ in points)]
    shared = _port([0], num_nodes, 1, "to_points", "from_points")
    return Topology(f"Star(n={num_nodes})", links, [] if non_blocking else shared)


def hub_and_spoke(num_nodes: int) -> Topology:
    """Every rank reaches every other, through its one port on a switch."""
    hub = Topology(f"HubAndSpoke(n={num_nodes})", _all_pairs(num_nodes))
    for rank in hub.nodes():
        hub.switches += _port([rank], num_nodes, 1, f"node_{rank}_out", f"node_{rank}_in")
    return hub


def dgx1() -> Topology:
    """Of each GPU's four neighbours, two are joined to it by two NVLinks."""
    return _from_shape("DGX1", shapes.dgx1())


def dgx_a100() -> Topology:
    return Topology("DGX_A100", _all_pairs(8, 12))


def amd4() -> Topology:
    return _from_shape("AMD4", shapes.hypercube(2))


def amd8() -> Topology:
    """Two sets of four GPUs, with a little more bandwidth within a set."""
    first = {0, 2, 3, 5}
    ranks = range(8)
    links = [[(a != b) * (5 + ((a in first) == (b in first))) for a in ranks] for b in ranks]
    return Topology("AMD8", links)


def nvlink_only(nvidia_smi_topo: str | None = None) -> Topology:
    """The NVLinks in the output of `nvidia-smi topo -m`, which is run if none is given."""
    text = _ask_nvidia_smi() if nvidia_smi_topo is None else nvidia_smi_topo
    return Topology("NVLinkOnly", read_table(text, "nvidia_smi_topo").nvlinks())


def distributed_fully_connected(
    local_topology: Topology, num_copies: int, remote_bw: float
) -> Topology:
    """Copies of a machine, with a link of its own between any two ranks of different copies."""
    return _copies("DistributedFullyConnected", local_topology, num_copies, remote_bw)


def distributed_hub_and_spoke(
    local_topology: Topology, num_copies: int, remote_bw: float
) -> Topology:
    """Copies of a machine, whose ranks share one port to the other copies."""
    whole = _copies("DistributedHubAndSpoke", local_topology, num_copies, remote_bw)
    size, switches = local_topology.num_nodes(), whole.switches
    for copy in range(num_copies):
        names = f"copy_{copy}_out_remote", f"copy_{copy}_in_remote"
        inside = range(copy * size, (copy + 1) * size)
        switches += _port(inside, whole.num_nodes(), remote_bw, *names)
    return Topology(whole.name, whole.links, switches)


def reverse_topology(topology: Topology) -> Topology:
    """Every link and switch points the other way."""
    switches = [
        (b, a, bandwidth, f"{name}_reversed") for a, b, bandwidth, name in topology.switches
    ]
    return Topology(f"Reverse{topology.name}", zip(*topology.links, strict=True), switches)


def binarize_topology(topology: Topology) -> Topology:
    """The same links with a bandwidth of 1, and no switches."""
    links = [[int(bandwidth > 0) for bandwidth in row] for row in topology.links]
    return Topology(f"Binarized{topology.name}", links)


def _all_pairs(ranks: int, bandwidth: int = 1) -> list[list[int]]:
    shapes.checked_name("full", ranks)
    return [[bandwidth] * rank + [0] + [bandwidth] * (ranks - 1 - rank) for rank in range(ranks)]


def _from_shape(name: str, shape: Shape) -> Topology:
    links = [[0] * shape.ranks for _ in range(shape.ranks)]
    for link in shape.links or ():
        links[link.target][link.source] = round(link.bandwidth / shapes.BANDWIDTH)
    return Topology(name, links)


def _port(
    inside: Sequence[int], ranks: int, bandwidth: float, outward: str, inward: str
) -> list[Switch]:
    """A switch for all that leaves a group of ranks, and one for all that enters it."""
    outside = [rank for rank in range(ranks) if rank not in inside]
    return [([*inside], outside, bandwidth, outward), (outside, [*inside], bandwidth, inward)]


def _copies(kind: str, local: Topology, copies: int, remote: float) -> Topology:
    if copies < 1:
        raise ValueError(f"num_copies must be at least 1, not {copies}")
    size = local.num_nodes()
    links = (
        [remote] * (copy * size) + row + [remote] * ((copies - 1 - copy) * size)
        for copy in range(copies)
        for row in local.links
    )

    def within(copy: int, ranks: list[int]) -> list[int]:
        return [copy * size + rank for rank in ranks]

    switches = [
        (within(copy, senders), within(copy, receivers), bandwidth, f"copy_{copy}_{name}_local")
        for senders, receivers, bandwidth, name in local.switches
        for copy in range(copies)
    ]
    return Topology(f"{kind}(local={local.name},copies={copies},bw={remote})", links, switches)


def _ask_nvidia_smi() -> str:
    command = ["nvidia-smi", "topo", "-m"]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SMI_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = str(error)
    else:
        if done.returncode == 0:
            return done.stdout
        reason = (done.stdout + done.stderr).strip() or f"exit status {done.returncode}"
    raise ValueError(
        f"cannot run `nvidia-smi topo -m` ({reason}). "
        "Run it on the machine with the GPUs, and pass its output to nvlink_only"
    )


# MSCCLang spreads these names over a package, whose modules programs also import.
for _part in ("amd", "distributed", "generic", "nvidia", "topology", "transformers"):
    globals()[_part] = sys.modules[f"{__name__}.{_part}"] = sys.modules[__name__]
