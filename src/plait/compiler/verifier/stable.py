"""Find the sends whose payload lies in the caller's array, and stays there until it is received.

A transport may read such a payload at any time up to then, and so need not copy it.
"""

from collections import defaultdict
from collections.abc import Callable

from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.races import Precedence
from plait.language.composition import Composition
from plait.language.places import SCRATCH, Place
from plait.language.schedule import Action, Wire
from plait.language.sweeps import GIVEN, MADE, Store, Sweep


def find_stable(graph: Graph, order: list[int]) -> dict[int, Place]:
    """The place for each such step. It holds whether the call is in place or not."""
    if graph.schedule.most_chunks > 1:  # Their slices are not one piece of memory.
        return {}
    # A symmetric graph does not say on which rank a receive runs, and so what it precedes.
    precedes = (lambda *_: False) if graph.is_symmetric else Precedence(graph, order).holds
    collective, ranks = graph.schedule.collective, range(len(graph.schedule.lanes))
    apart = _find(graph, order, precedes, [{} for _ in ranks])
    in_place = _find(graph, order, precedes, [collective.aliases(rank) for rank in ranks])
    return {node: place for node, place in apart.items() if node in in_place}


def _find(
    graph: Graph,
    order: list[int],
    precedes: Callable[[int, int], bool],
    aliases: list[dict[Place, Place]],
) -> dict[int, Place]:
    receivers: dict[int, list[int]] = defaultdict(list)
    for send, receive in graph.messages():
        receivers[send].append(receive)

    stable = {}
    later_writers: dict[tuple[int, Place], list[int]] = defaultdict(list)
    for node in reversed(order):
        step, rank = graph.steps[node], graph.sites[node].rank
        same = aliases[rank]
        copied = step.sources if step.action is Action.MOVE and len(step.sources) == 1 else ()
        holders = (each for each in (*copied, *step.targets) if isinstance(each, Place))
        place = next((each for each in holders if each.buffer is not SCRATCH), None)
        if place and step.action is Action.MOVE and receivers[node]:
            writers = later_writers[rank, same.get(place, place)]
            if all(precedes(r, writer) for r in receivers[node] for writer in writers):
                stable[node] = place
        onto_itself = [same.get(source) for source in copied if isinstance(source, Place)]
        for target in step.targets:
            if isinstance(target, Place) and target not in onto_itself:
                later_writers[rank, target].append(node)
    return stable


def find_stable_sweeps(whole: Composition, sweeps: list[Sweep]) -> dict[int, Store]:
    """The same for a rank's proved sweeps, by their numbers.

    No rank sees the others' steps. But a result has the rank's own contribution in it. So if that
    has left by one message alone, the result's arrival shows that the message was received.
    """
    wires = {
        number: count
        for number, sweep in enumerate(sweeps)
        if (count := sum(not isinstance(target, Store) for target in sweep.targets))
    }
    # In place, the output is the input too.
    written = {
        number: chunks
        for number, sweep in enumerate(sweeps)
        if MADE in sweep.targets
        and not sweep.only_delivers
        and (chunks := sweep.bundle.within(whole.output))
    }

    def is_safe(send: int, write: int) -> bool:
        chunks, writer = written[write].within(sweeps[send].bundle), sweeps[write]
        if write <= send or not chunks:
            return True
        is_last = not any(chunks.within(each) for other, each in written.items() if other > write)
        only_receives = len(writer.sources) == 1 and isinstance(writer.sources[0], Wire)
        if not (whole.finished and is_last and only_receives and wires[send] == 1):
            return False
        return all(
            other == send
            or sweeps[other].loop > writer.loop
            or (other >= write and sweeps[other].keeps_step(writer))
            for other in wires
            if chunks.within(sweeps[other].bundle)
        )

    stable = {}
    for number in wires:
        sweep = sweeps[number]
        copied = sweep.sources if len(sweep.sources) == 1 else ()
        store = next((each for each in (GIVEN, MADE) if each in (*copied, *sweep.targets)), None)
        arrays = [whole.input, whole.output] if store == GIVEN else [whole.output]
        if store is None or sweep.form.result or sweep.bundle.without(arrays):
            continue
        if all(is_safe(number, write) for write in written):
            stable[number] = store
    return stable
