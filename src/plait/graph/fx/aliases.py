"""Which values of a graph may share memory, and so whether an operand can stand for its copy."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from plait.graph.fx.effects import Effects

_MODE_SWITCHES = ("_set_grad_enabled", "_enter_inference_mode")


@dataclass(eq=False)
class _Memory:
    """What is known of a set of values that may overlap. Writes are positions in the graph."""

    outside: bool = False
    returned: bool = False
    volatile: bool = False
    writes: set[int] = field(default_factory=set)
    values: list[Node] = field(default_factory=list)


class Aliases:
    """If the graph `trains`, autograd holds values until backward. The caller may meanwhile
    overwrite the outputs, and the inputs that are `volatile`.
    """

    def __init__(
        self,
        graph: Graph,
        volatile: Collection[Node],
        trains: bool,
        effects: Callable[[Node], Effects],
    ) -> None:
        self._trains = trains
        self._position = {node: index for index, node in enumerate(graph.nodes)}
        self._memory = {node: _Memory(values=[node]) for node in graph.nodes}
        self._whole: set[Node] = set()
        # One input may be a view of another, so a write to any counts as a write to all.
        self._outside_writes: set[int] = set()
        # A copy made where gradients are off also cuts its result off from autograd.
        self._switches_modes = any(
            getattr(node.target, "__name__", "") in _MODE_SWITCHES for node in graph.nodes
        )
        for node in graph.nodes:
            memory = self._memory[node]
            if node.op in ("placeholder", "get_attr"):
                memory.outside, memory.volatile = True, node in volatile
            elif node.op == "output":
                for each in node.all_input_nodes:
                    self._memory[each].returned = True
            else:
                self._note(node, effects(node))

    def _note(self, node: Node, effects: Effects) -> None:
        self._memory[node].outside = not effects.known
        if not effects.known:
            self._outside_writes.add(self._position[node])
        elif not effects.shares:
            self._whole.add(node)
        for each in effects.shares:
            self._merge(node, each)
        for each in effects.writes:
            self._memory[each].writes.add(self._position[node])
        if any(self._memory[each].outside for each in effects.writes):
            self._outside_writes.add(self._position[node])

    def _merge(self, a: Node, b: Node) -> None:
        small, large = sorted((self._memory[a], self._memory[b]), key=lambda m: len(m.values))
        if small is large:
            return
        large.outside |= small.outside
        large.returned |= small.returned
        large.volatile |= small.volatile
        large.writes |= small.writes
        large.values += small.values
        self._memory.update(dict.fromkeys(small.values, large))

    def _writes(self, value: Node) -> set[int]:
        memory = self._memory[value]
        return memory.writes | self._outside_writes if memory.outside else memory.writes

    def is_returned(self, value: Node) -> bool:
        return self._memory[value].returned

    def can_share(self, operand: Node, result: Node, call: Node, may_be_held: bool) -> bool:
        """Whether no one could tell if `result`, which `call` copies from `operand`, were it.

        `may_be_held` says that autograd may hold the operand for something other than `call`.
        """
        old, new = self._memory[operand], self._memory[result]
        writes = self._writes(operand) | self._writes(result)
        if self._switches_modes or max(writes, default=-1) > self._position[call]:
            return False
        if self._trains and (old.volatile or old.returned or (new.returned and may_be_held)):
            return False
        return not new.returned or (operand in self._whole and not old.returned and not old.outside)

    def changes_nothing(self, write: Node, operand: Node, result: Node, call: Node) -> bool:
        """Whether `write`, which stores `result` into `operand`, finds both as `call` left them."""
        writes = self._writes(operand) | self._writes(result)
        between = any(self._position[call] < each < self._position[write] for each in writes)
        return not between and not self._switches_modes

    def forget(self, write: Node) -> None:
        for each in write.all_input_nodes:
            self._memory[each].writes.discard(self._position[write])
        self._outside_writes.discard(self._position[write])

    def add(self, new: Node, result: Node, shared: Node | None) -> None:
        """`new` now stands for `result`, and may be the same memory as `shared`."""
        if new not in self._memory:
            self._position[new] = self._position[result]
            self._memory[new] = _Memory(values=[new])
            if shared is None or shared in self._whole:
                self._whole.add(new)
        self._merge(new, result)
        if shared is not None:
            self._merge(new, shared)
