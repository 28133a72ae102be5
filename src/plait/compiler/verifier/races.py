"""Prove that any two steps that conflict on a chunk always run in the same order."""

from collections import defaultdict
from typing import NamedTuple

from plait.compiler.verifier.graph import Graph
from plait.errors import VerificationError
from plait.language.places import INPUT, OUTPUT, Place
from plait.language.schedule import Action


class Races(NamedTuple):
    in_place: bool
    ordered_locally: bool  # No conflict is kept in order by messages alone.


class Precedence:
    """Answers whether one step must end before another starts.

    Only what holds on every transport counts. Room on a connection orders nothing, nor does the
    end of a loan without a reply, which a copy in staging memory does not wait for.
    """

    def __init__(self, graph: Graph, order: list[int]) -> None:
        self._graph = graph
        self._position = [0] * len(order)
        for position, node in enumerate(order):
            self._position[node] = position
        self._remote: dict[int, list[int]] = defaultdict(list)
        for (receive, _), send in graph.sender.items():
            self._remote[receive].append(send)
        for lend, reclaim in graph.reclaim.items():
            if graph.has_reply(lend):
                self._remote[reclaim].append(graph.borrower[lend])
        self.used_messages = False

    def holds(self, first: int, second: int) -> bool:
        if self._reaches(first, second, {}):
            return True
        found = self._reaches(first, second, self._remote)
        self.used_messages |= found
        return found

    def _reaches(self, first: int, second: int, remote: dict[int, list[int]]) -> bool:
        sites, position = self._graph.sites, self._position
        lane = sites[first][:2]
        seen = {second}
        queue = [second]
        # Breadth first, since the tie is nearly always direct; and never back past `first`.
        for node in queue:
            if position[node] < position[first]:
                continue
            if sites[node][:2] == lane:
                return True
            for other in (*self._graph.local[node], *remote.get(node, ())):
                if other not in seen:
                    seen.add(other)
                    queue.append(other)
        return False


def check_races(graph: Graph, order: list[int]) -> Races:
    collective = graph.schedule.collective
    precedence = Precedence(graph, order)
    if race := _find_race(graph, order, precedence, [{} for _ in range(collective.ranks)]):
        raise race
    aliases = [collective.aliases(rank) for rank in range(collective.ranks)]
    in_place = not any(aliases) or not _find_race(graph, order, precedence, aliases)
    return Races(in_place, not precedence.used_messages)


def _find_race(
    graph: Graph, order: list[int], precedence: Precedence, aliases: list[dict[Place, Place]]
) -> VerificationError | None:
    writer: dict[tuple[int, Place], int] = {}
    readers: dict[tuple[int, Place], list[int]] = defaultdict(list)
    for node in order:
        step, rank = graph.steps[node], graph.sites[node].rank
        if step.action is Action.RECLAIM:
            continue
        same = aliases[rank]
        reads = [source for source in step.sources if isinstance(source, Place)]
        writes = [target for target in step.targets if isinstance(target, Place)]
        if step.action is Action.MOVE and len(step.sources) == len(reads) == 1:
            writes = [place for place in writes if place != same.get(reads[0])]  # Onto itself.

        for place, writing in (*((p, False) for p in reads), *((p, True) for p in writes)):
            chunk = (rank, same.get(place, place))
            rivals = readers.pop(chunk, []) if writing else []
            if chunk in writer:
                if place.buffer is INPUT and chunk[1].buffer is OUTPUT:
                    return graph.error("race", node, f"in place, {place} is gone by now", place)
                rivals.append(writer[chunk])
            for rival in rivals:
                # A loan uses its chunks from the lend until the reclaim.
                if rival != node and not precedence.holds(graph.reclaim.get(rival, rival), node):
                    verb = "writes" if writing else "reads"
                    problem = f"it {verb} {place} in a race with\n  {graph.describe(rival)}"
                    return graph.error("race", node, problem, place)
            if writing:
                writer[chunk] = node
            else:
                readers[chunk].append(node)
    return None
