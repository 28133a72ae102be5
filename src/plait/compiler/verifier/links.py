"""Prove that a schedule sends only over links that a topology has."""

from plait.compiler.verifier.graph import Graph
from plait.errors import VerificationError
from plait.language.program import Program
from plait.language.schedule import Schedule
from plait.topology import Topology


def check_program_links(program: Program) -> None:
    """No pass sends a message that the program does not ask for."""
    topology = program.topology
    for operation in program.operations if topology.links is not None else ():
        end = operation.target.rank
        for start in {source.rank for source in operation.sources} - {end}:
            if not topology.has_link(start, end):
                problem = f"{topology} has no link from rank {start} to rank {end}"
                raise VerificationError(f"{program.name} needs {operation}, but {problem}", "link")


def check_links(schedule: Schedule, topology: Topology) -> None:
    if topology.ranks != schedule.collective.ranks:
        raise VerificationError(
            f"{schedule.name} is a schedule of {schedule.collective}, "
            f"but the topology is {topology}",
            "link",
        )
    if topology.links is None:
        return
    graph = Graph(schedule)
    for (sender, receiver, _), sends in graph.sends.items():
        ways = [(sender, receiver), (receiver, sender)][: 1 + any(map(graph.has_reply, sends))]
        for start, end in ways:
            if not topology.has_link(start, end):
                problem = f"{topology} has no link from rank {start} to rank {end}"
                raise graph.error("link", sends[0], problem)
