"""Prove that any two steps that conflict on a chunk always run in the same order."""

from collections import defaultdict
from functools import cached_property

from plait.compiler.verifier.graph import Graph
from plait.errors import VerificationError
from plait.language.cells import Cells
from plait.language.places import INPUT, Place
from plait.language.schedule import Action


class Precedence:
    """Answers whether one step must end before another starts.

    Only what holds on every transport counts. Room on a connection orders nothing, nor does the
    end of a loan without a reply, which a copy in staging memory does not wait for.
    """

    def __init__(self, graph: Graph, order: list[int]) -> None:
        self._graph = graph
        self._order = order
        # The last tie found between two lanes. Without it, each step would search back to its wait.
        self._known: dict[tuple[int, ...], tuple[int, int]] = {}
        self.used_messages = False  # Some conflict is kept in order by messages alone.

    @cached_property
    def _position(self) -> list[int]:
        positions = [0] * len(self._order)
        for position, node in enumerate(self._order):
            positions[node] = position
        return positions

    @cached_property
    def _remote(self) -> dict[int, list[int]]:
        graph = self._graph
        if graph.is_symmetric:  # A chain of messages may end on another rank than it starts from.
            return {}
        remote = {receive: list(sends.values()) for receive, sends in graph.senders.items()}
        for lend, reclaim in graph.reclaim.items():
            if graph.has_reply(lend):
                remote[reclaim] = [graph.borrower[lend]]
        return remote

    def holds(self, first: int, second: int) -> bool:
        one, other = self._graph.sites[first], self._graph.sites[second]
        if one.lane == other.lane and one.rank == other.rank:
            return first <= second
        if first in self._graph.local[second]:
            return True
        lanes = *one[:2], *other[:2]
        earlier, later = self._known.get(lanes, (-1, -1))
        if first <= earlier and later <= second:
            return True
        if (found := self._reach(first, second, {})) is None:
            if (found := self._reach(first, second, self._remote)) is None:
                return False
            self.used_messages = True
        self._known[lanes] = found, second
        return True

    def _reach(self, first: int, second: int, remote: dict[int, list[int]]) -> int | None:
        """A step that `second` follows, and that is `first` or later in its lane."""
        sites, position = self._graph.sites, self._position
        lane = sites[first][:2]
        seen = {second}
        queue = [second]
        # Breadth first, since the tie is nearly always short; and never back past `first`.
        for node in queue:
            if position[node] < position[first]:
                continue
            if sites[node][:2] == lane:
                return node
            for other in (*self._graph.local[node], *remote.get(node, ())):
                if other not in seen:
                    seen.add(other)
                    queue.append(other)
        return None


def find_race(
    graph: Graph, order: list[int], precedence: Precedence, cells: Cells, keeps_input: bool
) -> VerificationError | None:
    """With `keeps_input`, it is also a race to read an input chunk whose cell has been written."""
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)

    def race(rivals: list[int], node: int, verb: str, place: Place) -> VerificationError | None:
        for rival in rivals:
            # A loan uses its chunks from the lend until the reclaim.
            if rival != node and not precedence.holds(graph.reclaim.get(rival, rival), node):
                problem = f"it {verb} {place} in a race with\n  {graph.describe(rival)}"
                example = "Nothing makes one wait for the other, so either may come first."
                return graph.error("race", node, problem, place, example)
        return None

    for node in order:
        step, bases = graph.steps[node], cells[graph.sites[node].rank]
        if step.action is Action.RECLAIM:
            continue
        chunks, read = step.chunks, []
        for place in step.sources:
            if not isinstance(place, Place):
                continue
            read.append(first := bases[place.buffer] + place.position)
            for cell in range(first, first + chunks):
                if cell in writer:
                    one = (
                        Place(place.buffer, place.position + cell - first) if chunks > 1 else place
                    )
                    if keeps_input and place.buffer is INPUT:
                        return graph.error("race", node, f"in place, {one} is gone by now", one)
                    if error := race([writer[cell]], node, "reads", one):
                        return error
                readers[cell].append(node)
        written: list[int] = []
        for target in step.targets:
            if not isinstance(target, Place):
                continue
            first = bases[target.buffer] + target.position
            # The engine goes chunk by chunk, through all of a step's operands at once.
            if chunks > 1 and any(0 < abs(other - first) < chunks for other in written):
                return graph.error("race", node, "two of its targets partly overlap", target)
            written.append(first)
            copies = len(step.sources) == 1 and step.action is Action.MOVE and not step.quantizes
            if copies and read == [first]:
                continue  # Onto itself.
            if chunks > 1 and any(0 < abs(other - first) < chunks for other in read):
                return graph.error("race", node, "what it reads and writes partly overlap", target)
            for cell in range(first, first + chunks):
                rivals = readers.pop(cell, [])
                if cell in writer:
                    rivals.append(writer[cell])
                one = Place(target.buffer, target.position + cell - first) if chunks > 1 else target
                if rivals and (error := race(rivals, node, "writes", one)):
                    return error
                writer[cell] = node
    return None
