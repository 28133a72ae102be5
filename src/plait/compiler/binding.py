"""Bind one rank's lanes to a protocol and a slice length. No step moves, and none is fused."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from hashlib import blake2b
from itertools import accumulate, count, islice, starmap
from typing import NamedTuple, TypeVar

from plait.compiler.plan import (
    CHANNEL_LIMIT,
    BoundStep,
    Dependency,
    Operand,
    Plan,
    Precision,
    Protocol,
    Where,
)
from plait.compiler.verifier import analyze
from plait.compiler.verifier.expressions import Piece
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.stable import find_stable
from plait.compiler.verifier.values import trace_values
from plait.language import Collective
from plait.language.collectives import COLLECTIVES, REDUCTIONS
from plait.language.places import SCRATCH, Place
from plait.language.schedule import Action, Form, Lane, Schedule, Source, Step, Target, Wire
from plait.language.symmetry import Symmetric, lanes_of

_Operand = TypeVar("_Operand", Source, Target)


class Task(NamedTuple):
    """What a step moves, and whether it adds the last contribution."""

    block: int
    part: int
    completes: bool
    form: Form | None  # None where nothing is quantized.


class _Proved(NamedTuple):
    """One rank's lanes, and what the verifier has found out about them."""

    name: str
    identity: str  # The same on all ranks only if they run the same schedule.
    collective: Collective
    lanes: tuple[Lane, ...]
    tasks: list[list[Task]]  # One for each chunk of each step.
    reduces: bool
    rounds_once: bool
    in_place: bool
    quantizes: bool
    stable: Mapping[tuple[int, int], Place] = {}  # By lane and step.


def bind(
    schedule: Schedule,
    rank: int,
    protocol: Protocol,
    slice_bytes: int,
    is_alltoallv: bool = False,
    closing_barrier: Plan | None = None,
    precision: Precision = Precision.exact,
    zero_copy: bool = False,
) -> Plan:
    """With `bind_composition`, the only way to a plan, so that nothing unproved runs.

    `is_alltoallv` is for an uneven all-to-all, where a rank knows its own blocks' lengths only.
    `precision` is that of the schedule's quantized values, if it has any. With `zero_copy`, the
    plan marks its stable payloads. TCP also needs the rank's plan of a `closing_barrier`.
    """
    verdict, order, values, _ = analyze(schedule)
    _check_limits(schedule, is_alltoallv)
    lanes, pieces = lanes_of(schedule, rank), [piece or (0, 0) for piece in values.pieces]
    if isinstance(schedule, Symmetric):
        rotation, nodes = schedule.rotation, count()
        pieces = [rotation.piece(*piece, rank) for piece in pieces]
    else:
        nodes = count(sum(len(lane) for own in schedule.lanes[:rank] for lane in own))
    quantizes = verdict.quantisations > 0
    forms = trace_values(Graph(schedule), order).forms() if quantizes else {}
    tasks = [
        [
            Task(*piece, is_whole and node in values.completes, forms.get(node))
            for node in islice(nodes, len(lane))
            for piece, is_whole in values.ranges.get(node) or [(Piece(*pieces[node]), True)]
        ]
        for lane in lanes
    ]
    facts = values.reduces, verdict.rounds_once, verdict.in_place, quantizes
    proved = _Proved(schedule.name, str(schedule), schedule.collective, lanes, tasks, *facts)
    if zero_copy and not quantizes:
        proved = proved._replace(stable=_stable_places(schedule, order, rank))
    if closing_barrier:
        proved = proved._replace(identity=f"{proved.identity} {closing_barrier.digest}")
    plan = _lay_out(proved, rank, is_alltoallv, precision)._replace(closing_barrier=closing_barrier)
    return with_protocol(plan, protocol, slice_bytes)


def _stable_places(schedule: Schedule, order: list[int], rank: int) -> dict[tuple[int, int], Place]:
    graph = Graph(schedule)
    found = {graph.sites[node]: place for node, place in find_stable(graph, order).items()}
    if isinstance(schedule, Symmetric):
        rotation = schedule.rotation
        return {site[1:]: rotation.place(place, rank) for site, place in found.items()}
    return {site[1:]: place for site, place in found.items() if site.rank == rank}


def with_opening(plan: Plan, opening: Plan, cell_bytes: int) -> Plan:
    """For an alltoallv. Blocks that fit a cell travel by `opening`, a plan of even blocks."""
    return plan._replace(
        name=f"{opening.name}, then {plan.name}",
        digest=digest_of(f"{plan.digest} {opening.digest} {cell_bytes}"),
        opening=opening,
        cell_bytes=cell_bytes,
    )


def precision_for(name: str, quantizes: bool, precision: Precision) -> Precision:
    if quantizes and precision is Precision.exact:
        raise ValueError(f"{name} quantizes its values, and so needs a precision")
    return precision if quantizes else Precision.exact


def with_protocol(plan: Plan, protocol: Protocol, slice_bytes: int) -> Plan:
    return plan._replace(
        name=f"{plan.name} ({protocol.name})",
        digest=digest_of(f"{plan.digest} {protocol} {slice_bytes}"),
        protocol=protocol,
        slice_bytes=slice_bytes,
    )


def digest_of(agreed: str) -> int:
    return int.from_bytes(blake2b(agreed.encode(), digest_size=8).digest())


def _lay_out(proved: _Proved, rank: int, is_alltoallv: bool, precision: Precision) -> Plan:
    """All of a plan but its protocol and slice length."""
    collective, lanes = proved.collective, _chunk_by_chunk(proved.lanes)
    inputs, outputs = collective.input_blocks(rank), collective.output_blocks(rank)
    scratch: dict[int, int] = {}
    precision = precision_for(proved.name, proved.quantizes, precision)

    @cache
    def operand(of: Source | Target, quantized: bool = False) -> Operand:
        if not isinstance(of, Place):
            where = Where.WIRE if isinstance(of, Wire) else Where.BACK
            return Operand(where, of.peer, of.channel, quantized)
        if of.buffer is SCRATCH:
            return Operand(
                Where.SCRATCH, scratch.setdefault(of.position, len(scratch)), 0, quantized
            )
        return Operand(Where(of.buffer), of.position // collective.parts)

    def length_of(block: int) -> tuple[int, int]:
        if not is_alltoallv:
            return 0, block
        return (0, inputs.index(block)) if block in inputs else (1, outputs.index(block))

    lends = _pair_loans(lanes)
    loans = {lend: number for number, lend in enumerate(sorted(set(lends.values())))}
    reuse, contributors = _order_slices(lanes, lends), cache(collective.contributors)
    bound = []
    for number, (lane, tasks) in enumerate(zip(lanes, proved.tasks, strict=True)):
        steps = []
        for index, (step, task) in enumerate(zip(lane, tasks, strict=True)):
            block, part, completes, form = task
            at, form = (number, index), form or Form((False,) * len(step.sources), False)
            steps.append(
                BoundStep(
                    step.action.value,
                    *(length_of(block) if step.sources else (0, 0)),
                    part,
                    len(contributors(block)) if completes else 1,
                    loans[lends[at]] if at in lends else 0,
                    tuple(map(operand, step.sources, form.sources)),
                    tuple(operand(target, form.result) for target in step.targets),
                    (*starmap(Dependency, step.after), *reuse.get(at, ())),
                    operand(proved.stable[at]) if at in proved.stable else None,
                    step.quantizes,
                    step.chunks,
                )
            )
        bound.append(_waiting_together(steps) or (BoundStep(),))

    return Plan(
        name=f"{proved.name} in {precision.name}" if precision else proved.name,
        rank=rank,
        digest=digest_of(f"{proved.identity} {collective.parts} {is_alltoallv} {precision}"),
        protocol=Protocol.simple,
        parts=collective.parts,
        slice_bytes=0,
        input_blocks=len(inputs),
        output_blocks=len(outputs),
        scratch_chunks=len(scratch),
        loans=len(loans),
        reduces=proved.reduces,
        rounds_once=proved.rounds_once,
        reads_output=any(
            of.where is Where.OUTPUT for steps in bound for step in steps for of in step.sources
        ),
        is_alltoallv=is_alltoallv,
        overlay=collective.overlay(rank) if proved.in_place else None,
        lanes=tuple(bound),
        precision=precision,
    )


def _chunk_by_chunk(lanes: tuple[Lane, ...]) -> tuple[Lane, ...]:
    """A step for each chunk. The first keeps the count, and the dependencies."""
    if all(step.chunks == 1 for lane in lanes for step in lane):
        return lanes
    starts = [list(accumulate((step.chunks for step in lane), initial=0)) for lane in lanes]

    def for_chunk(step: Step, offset: int) -> Step:
        def shifted(of: _Operand) -> _Operand:
            return Place(of.buffer, of.position + offset) if isinstance(of, Place) else of

        one = Step(step.action, (*map(shifted, step.sources),), (*map(shifted, step.targets),))
        after = tuple((lane, starts[lane][index]) for lane, index in step.after)
        return one if offset else replace(one, after=after, chunks=step.chunks)

    return tuple(
        tuple(for_chunk(step, offset) for step in lane for offset in range(step.chunks))
        for lane in lanes
    )


def _waiting_together(steps: list[BoundStep]) -> tuple[BoundStep, ...]:
    """The chunks of one message move at once, so the first waits for all that any has to."""
    for index, step in enumerate(steps):
        if step.chunks > 1:
            waits = [each for one in steps[index : index + step.chunks] for each in one.after]
            steps[index] = step._replace(after=tuple(dict.fromkeys(waits)))
    return tuple(steps)


def _check_limits(schedule: Schedule, is_alltoallv: bool) -> None:
    """These look at every rank's lanes, so that all ranks refuse alike."""
    if schedule.channels() > CHANNEL_LIMIT:
        raise ValueError(
            f"{schedule.name} needs {schedule.channels()} channels with those for replies, "
            f"but the limit is {CHANNEL_LIMIT}"
        )
    analysis, collective = analyze(schedule), schedule.collective
    is_built_in = type(collective) in COLLECTIVES.values()
    if analysis.values.reduces and is_built_in and not isinstance(collective, REDUCTIONS):
        raise ValueError(
            f"{schedule.name} reduces chunks, but {collective.name} has no operator to do it with. "
            "Remove that step, whose result nothing uses"
        )
    if is_alltoallv and not goes_straight(schedule):
        raise cannot_forward(schedule.name)


def goes_straight(schedule: Schedule) -> bool:
    """Whether an all-to-all can run with counts, of which a rank knows only its own."""
    analysis, ranks = analyze(schedule), schedule.collective.ranks
    forwards = any(
        piece and site.rank not in divmod(piece.block, ranks)
        for (site, _), piece in zip(schedule.steps(), analysis.values.pieces, strict=True)
    )
    # Empty slices are left out, and with them any order that their messages gave.
    return not forwards and analysis.is_ordered_locally and schedule.most_chunks == 1


def cannot_forward(name: str) -> ValueError:
    return ValueError(
        f"{name} cannot run an all_to_all with counts in low precision or on a GPU, where "
        "every block must go straight to its receiver. Use direct or pairwise"
    )


_At = tuple[int, int]  # lane, step


def _pair_loans(lanes: tuple[Lane, ...]) -> dict[_At, _At]:
    """For each lend and each reclaim, the lend."""
    lends: dict[_At, _At] = {}
    out: dict[object, deque[_At]] = defaultdict(deque)
    for number, lane in enumerate(lanes):
        for index, step in enumerate(lane):
            if step.action is Action.LEND:
                lends[number, index] = (number, index)
                out[step.targets[0]].append((number, index))
            elif step.action is Action.RECLAIM:
                lends[number, index] = out[step.sources[0]].popleft()
    return lends


def _order_slices(lanes: tuple[Lane, ...], lends: dict[_At, _At]) -> dict[_At, list[Dependency]]:
    """Slices share scratch: a lane takes a chunk only when the others are done with the last one's.

    Running the slices one after another meets these dependencies, so they add no deadlock.
    """
    users: dict[Place, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, lane in enumerate(lanes):
        for index in range(len(lane)):
            step = lane[lends.get((number, index), (number, index))[1]]
            for place in (*step.sources, *step.targets):
                if isinstance(place, Place) and place.buffer is SCRATCH:
                    users[place][number].append(index)
    waits: dict[_At, list[Dependency]] = defaultdict(list)
    for uses in users.values():
        for number, own in uses.items():
            waits[number, own[0]] += [
                Dependency(other, theirs[-1], lag=1)
                for other, theirs in uses.items()
                if other != number
            ]
    return waits
