"""Bind one rank's part of a composition, as `binding.py` does that of a schedule."""

from functools import lru_cache

from plait.compiler.binding import cannot_forward, digest_of, precision_for, with_protocol
from plait.compiler.expansion import expand, prove
from plait.compiler.plan import BoundStep, Operand, Plan, Precision, Protocol, SweptLanes, Where
from plait.compiler.sweep_binding import Layout
from plait.compiler.verifier.stable import find_stable_sweeps
from plait.language.collectives import REDUCTIONS
from plait.language.composition import Composition, View
from plait.language.places import Buffer, Place
from plait.language.schedule import Action, Lane, Schedule, Source, Step, Wire


def bind_composition(
    view: View,
    rank: int,
    channels: int,
    protocol: Protocol,
    slice_bytes: int,
    is_alltoallv: bool = False,
    precision: Precision = Precision.exact,
    zero_copy: bool = False,
) -> Plan:
    plan = _lay_out(view, rank, channels, is_alltoallv, precision, zero_copy)
    return with_protocol(plan, protocol, slice_bytes)


_expanded = lru_cache(maxsize=8)(expand)


@lru_cache(maxsize=8)
def _lay_out(
    view: View, rank: int, channels: int, is_alltoallv: bool, precision: Precision, zero_copy: bool
) -> Plan:
    from plait.compiler.verifier.bound_steps import check_bound_steps  # It imports NumPy.

    whole = view(rank)
    name, job, conversions = whole.name, whole.collective, whole.conversions
    if is_alltoallv and not composition_goes_straight(whole):
        raise cannot_forward(name)
    precision = precision_for(name, conversions.quantisations > 0, precision)
    sweeps = _expanded(view, rank)
    stable = find_stable_sweeps(whole, sweeps) if zero_copy else {}
    layout = Layout(whole, sweeps, channels, is_alltoallv, stable)
    lanes = SweptLanes(layout.lengths, layout.sweeps)
    check_bound_steps(whole, lanes, layout.loops)
    parts, widened = job.parts * channels, ", widened" if conversions.widens else ""
    return Plan(
        name=f"{name} in {precision.name}" if precision else f"{name}{widened}",
        rank=rank,
        digest=digest_of(f"{name}: {job} {conversions} {parts} {is_alltoallv} {precision}"),
        protocol=Protocol.simple,
        parts=parts,
        slice_bytes=0,
        input_blocks=len(job.input_blocks(rank)),
        output_blocks=len(job.output_blocks(rank)),
        scratch_chunks=layout.scratch_chunks,
        loans=0,
        reduces=isinstance(job, REDUCTIONS) and job.ranks > 1,
        rounds_once=prove(whole).rounds_once,
        reads_output=layout.reads_output,
        is_alltoallv=is_alltoallv,
        overlay=job.overlay(rank),
        lanes=lanes,
        precision=precision,
        widens=conversions.widens,
    )


def whole_schedule(view: View) -> Schedule:
    """Every rank's steps of a composition as it is bound. No rank needs that to run its own."""
    first = view(0)
    job = first.collective

    def operand(of: Operand, part: int) -> Source:
        if of.where is Where.WIRE:
            return Wire(of.number, of.channel)
        position = of.number if of.where is Where.SCRATCH else of.number * job.parts + part
        return Place(Buffer(of.where), position)

    def unbound(step: BoundStep) -> Step:
        return Step(
            Action.MOVE,
            tuple(operand(source, step.part) for source in step.sources),
            tuple(operand(target, step.part) for target in step.targets),
            tuple((lane, index) for lane, index, lag in step.after if not lag),
            quantizes=step.quantizes and not first.conversions.widens,
        )

    def lanes(rank: int) -> tuple[Lane, ...]:
        layout = Layout(view(rank), expand(view, rank), 1, False)
        bound = SweptLanes(layout.lengths, layout.sweeps)
        return tuple(tuple(map(unbound, lane)) for lane in bound)

    return Schedule(first.name, job, tuple(map(lanes, range(job.ranks))))


def composition_goes_straight(whole: Composition) -> bool:
    return all(len(phase.group) == whole.collective.ranks for phase in whole.phases)
