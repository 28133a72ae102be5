"""The pass that quantizes values, and the proof that none is quantized more than twice."""

import random
from dataclasses import replace

import pytest

import plait
from plait import algorithms
from plait.compiler.composition_binding import whole_schedule
from plait.compiler.expansion import prove
from plait.compiler.passes.pipeline import lower
from plait.compiler.passes.quantization import choose_conversions, quantize
from plait.compiler.verifier import analyze
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.values import trace_values
from plait.language.composition import Composer, Conversions, View
from plait.language.places import INPUT, OUTPUT, SCRATCH, Place
from plait.language.schedule import Action, Schedule, Step, Wire
from plait.planner.quantization import QUANTIZABLE, REDUCING
from plait.topology import Topology
from tests.unit.compiler.interpreter import fault_of
from tests.unit.compiler.test_compositions import LAYOUTS, label

EVERY = [algorithms.get(each, name) for each in QUANTIZABLE for name in algorithms.names(each)]


def quantized_view(composer, topology):
    return View(composer, topology, 0, choose_conversions(View(composer, topology)(0), topology))


def quantized(algorithm, topology):
    if isinstance(algorithm, Composer):
        return whole_schedule(quantized_view(algorithm, topology))
    is_flat = isinstance(algorithm, plait.Algorithm)
    exact = lower(algorithm.trace(topology)) if is_flat else plait.compile(algorithm, topology)
    return quantize(exact, topology)


def check(algorithm, topology):
    verdict = plait.verify(schedule := quantized(algorithm, topology))
    assert verdict.same_bits and verdict.in_place
    most = 2 if algorithm.collective.name in REDUCING else 1
    assert (topology.ranks > 1) <= verdict.quantisations <= most * (topology.ranks > 1)
    if isinstance(algorithm, Composer):  # What one rank proves, the whole schedule bears out.
        own = quantized_view(algorithm, topology)(0)
        assert prove(own).quantisations == verdict.quantisations
    return schedule


@pytest.mark.parametrize("algorithm", EVERY, ids=label)
def test_every_algorithm_keeps_its_bits_alike_within_two_quantisations(algorithm):
    for hosts in LAYOUTS if isinstance(algorithm, Composer) else LAYOUTS[:-2]:
        schedule = check(algorithm, Topology(hosts))
        if len(hosts) < 6:
            assert fault_of(schedule, random.Random(0)) is None


@pytest.mark.slow
def test_random_layouts(soak):
    composers = [each for each in EVERY if isinstance(each, Composer)]
    for seed in range(15 * soak):
        rng = random.Random(seed)
        hosts = rng.choices(range(rng.choice([2, 3, 6, 20, 100])), k=rng.randint(2, 36))
        check(rng.choice(composers), Topology(tuple(hosts)))


@pytest.mark.parametrize(("hosts", "each"), [(128, 8), (1000, 1), (1, 64)])
def test_a_rank_of_a_large_job_proves_the_bound_from_phases(hosts, each):
    topology = Topology(tuple(rank // each for rank in range(hosts * each)))
    explanation = plait.explain("all_reduce", topology, 1 << 28, precision="fp8")
    assert explanation.verdict.quantisations == 2


def quantized_messages(schedule):
    """For each pair of ranks, whether each of its messages is quantized."""
    graph = Graph(schedule)
    forms = trace_values(graph, analyze(schedule).order).forms()
    return [
        (a, b, forms[node].result) for (a, b, _), nodes in graph.sends.items() for node in nodes
    ]


@pytest.mark.parametrize("name", ["two_shot", "one_shot", "hierarchical_two_shot", "relay"])
def test_all_that_crosses_between_hosts_is_quantized(name):
    topology = Topology((0, 0, 1, 1, 2, 2))
    messages = quantized_messages(quantized(algorithms.get("all_reduce", name), topology))
    crossing = [is_quantized for a, b, is_quantized in messages if not topology.shares_memory(a, b)]
    assert crossing and all(crossing)


def test_a_partial_sum_that_has_been_quantized_travels_exact():
    messages = quantized_messages(
        quantized(algorithms.get("all_reduce", "ring"), Topology((0,) * 5))
    )
    assert sum(is_quantized for *_, is_quantized in messages) == 5 * (1 + 4)
    assert len(messages) == 5 * (4 + 4)


def with_steps(schedule, change):
    lanes = tuple(tuple(tuple(map(change, lane)) for lane in own) for own in schedule.lanes)
    return replace(schedule, lanes=lanes)


def test_a_ring_that_quantizes_every_hop_is_refused():
    ring = quantized(algorithms.get("all_reduce", "ring"), Topology((0,) * 4))
    every_sum = with_steps(ring, lambda s: replace(s, quantizes=s.quantizes or len(s.sources) > 1))
    with pytest.raises(plait.VerificationError, match="for the third time") as caught:
        plait.verify(every_sum)
    assert caught.value.fault == "precision"


def all_gather_of_two(own_step):
    def lanes(rank):
        wire = Wire(1 - rank, 0)
        send = Step(Action.MOVE, (Place(INPUT, 0),), (wire,), quantizes=True)
        receive = Step(Action.MOVE, (wire,), (Place(OUTPUT, 1 - rank),))
        return ((send, *own_step(Place(OUTPUT, rank))), (receive,))

    return Schedule("mine", plait.AllGather(2), (lanes(0), lanes(1)))


def test_an_owner_that_keeps_its_exact_value_has_other_bits():
    def copy(quantizes):
        return lambda home: [Step(Action.MOVE, (Place(INPUT, 0),), (home,), quantizes=quantizes)]

    assert plait.verify(all_gather_of_two(copy(True))).same_bits
    assert not plait.verify(all_gather_of_two(copy(False))).same_bits


def test_scratch_cannot_change_its_layout_in_place():
    spare = (Place(SCRATCH, 0),)
    with pytest.raises(plait.VerificationError, match="converts a chunk of scratch in place"):
        plait.verify(
            all_gather_of_two(
                lambda home: [
                    Step(Action.MOVE, (Place(INPUT, 0),), spare),
                    Step(Action.MOVE, spare, (*spare, home), quantizes=True),
                ]
            )
        )


def test_a_composition_that_quantizes_three_times_is_refused():
    relay = algorithms.get("all_reduce", "relay")
    view = View(relay, Topology((0, 0, 1, 1)), 0, Conversions(results=True, inputs=True, stage=0))
    with pytest.raises(plait.VerificationError, match="for the third time"):
        prove(view(0))


def test_what_knows_no_precision_refuses_a_quantized_schedule():
    schedule = plait.explain("all_reduce", 2, 1 << 20, precision="fp8").schedule
    for use in (
        lambda: plait.to_xml(schedule),
        lambda: plait.simulate(schedule, plait.topology.ring(2), 1024),
        lambda: plait.explain("all_reduce", 2, 1024, algorithm=schedule),
    ):
        with pytest.raises(ValueError, match="quantiz"):
            use()
