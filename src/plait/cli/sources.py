"""Algorithms, schedule files and topologies, as commands name them."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import plait

if TYPE_CHECKING:
    from plait.language import Algorithm, Schedule
    from plait.language.composition import Composer
    from plait.topology import Topology

TOPOLOGY_HELP = "ring:8, mesh:4x4, torus:8x8, dgx1 or a file, with options as in ring:8,fail=0-1."


def is_xml(source: str) -> bool:
    if source == "-" or source.lower().endswith(".xml"):
        return True
    if source.endswith(".py") or not os.path.isfile(source):
        return Path(source).is_fifo()  # A look into a pipe would use it up.
    with suppress(OSError), open(source, "rb") as file:
        start = file.read(4096).replace(b"\0", b"")
        return b"<algo" in start and b"import " not in start
    return False


def refuse_script(source: str | None) -> None:
    """For commands that take a schedule, and would look for a built-in algorithm of that name."""
    if source and source.endswith(".py"):
        file = Path(source).with_suffix(".xml").name
        raise ValueError(
            f"{source} is a script, not a schedule: make one with plait compile {source} > {file}"
        )


def check_algorithm(collective: str, name: str | None) -> None:
    """`--algorithm` of a command that plans for a job, which has no shape."""
    from plait.language.collectives import COLLECTIVES

    refuse_script(name)
    if name and collective in COLLECTIVES:
        on_mesh = plait.algorithms.names(collective, plait.topology.mesh(2, 2))
        if name in on_mesh and name not in plait.algorithms.names(collective):
            raise ValueError(
                f"{name} needs a 2D mesh, so give a file, as from "
                f"plait compile {name} --topology mesh:2x2 > {name}.xml"
            )


def read_topology(text: str, *sources: str) -> "Topology":
    """Says on standard error what was assumed. `sources` are the command's other inputs."""
    if [text.partition(",")[0], *sources].count("-") > 1:
        raise ValueError("only one input can come from standard input")
    topology = plait.load_topology(text)
    for assumption in topology.assumptions:
        print(f"assumed: {assumption}", file=sys.stderr)
    return topology


def built_in(
    source: str, topology: "Topology", root: int | None = None, usual: str = "all_reduce"
) -> "Algorithm | Composer":
    """`source` is collective=name, or a name. One that several collectives have is `usual`'s."""
    from plait.language.collectives import COLLECTIVES

    collective, _, name = source.lower().rpartition("=")
    mesh = plait.topology.mesh(2, 2)  # Every built-in algorithm is among those for it.
    known = {each: plait.algorithms.names(each, mesh) for each in COLLECTIVES}
    having = [collective] if collective else [each for each in known if name in known[each]]
    if meant := [each for each in known if each.replace("_", "") == name.replace("_", "")]:
        example = f"{meant[0]}={known[meant[0]][0]}"
        raise ValueError(f"{meant[0]} is a collective: name an algorithm too, as in {example}")
    if usual in having:
        having = [usual]
    if not having:
        names = ", ".join(dict.fromkeys(name for names in known.values() for name in names))
        file = "a schedule file" if os.path.isfile(source) else "a file"
        raise ValueError(
            f"{source!r} is neither {file} nor a built-in algorithm: those are {names}"
        )
    if len(having) > 1:
        raise ValueError(f"say which is meant: {', '.join(f'{each}={name}' for each in having)}")
    algorithm = plait.algorithms.get(having[0], name)
    if name not in plait.algorithms.names(having[0]) and len(topology.sides) != 2:
        raise ValueError(f"{name} needs a 2D mesh, such as --topology mesh:4x4")
    if root is not None and not algorithm.collective.has_root:
        raise ValueError(f"{algorithm.collective.name} has no root")
    return algorithm


def to_simulate(
    source: str, topology: "Topology", nbytes: int, root: int | None, usual: str = "all_reduce"
) -> "Algorithm | Composer | Schedule":
    """A file, a built-in algorithm, or collective=synthesized for the fast search's."""
    refuse_script(source)
    if is_xml(source):
        return plait.load(source, root=root)
    collective, _, name = source.lower().rpartition("=")
    if name in ("synthesized", "synthesised"):
        return plait.synthesize(collective or usual, topology, max(nbytes, 1), root=root or 0)
    return built_in(source, topology, root, usual)
