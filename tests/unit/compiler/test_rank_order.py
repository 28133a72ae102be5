"""The verdict on rank order, the algorithms that have it, and the planner's use of both."""

import random
from dataclasses import replace

import pytest

import plait
from plait import INPUT, OUTPUT, SCRATCH, algorithms
from plait.algorithms.hierarchical import COMPOSERS
from plait.algorithms.ordered import RELAYS, SEGMENTED_FOLDS
from plait.compiler.expansion import expand, prove
from plait.language.collectives import REDUCTIONS
from plait.planner.choice import find_candidates, table
from plait.planner.spec import Constraints, Rounding
from plait.planner.targets.cpu import Cpu
from plait.planner.tuning import Timings
from plait.topology import Network, Topology
from tests.unit.compiler.test_compositions import LAYOUTS, label, messages

PAIRS = Topology((0, 0, 1, 1), network=Network(speed=1e9))


@pytest.mark.parametrize(
    ("tree", "in_rank_order", "rounds_once"),
    [
        ((0, 1, 2, 3), True, True),
        ((((0, 1), 2), 3), True, False),
        (((0, 1, 2), 3), True, False),
        ((0, 1, 3, 2), False, True),
        ((3, 2, 1, 0), False, True),
        (((0, 1), (2, 3)), False, False),
        ((0, (1, 2, 3)), False, False),
        (((0, 2), 1, 3), False, False),
        (((0, 2, 1), 3), False, False),
    ],
    ids=str,
)
def test_the_verdict_follows_the_expression_and_not_the_name(tree, in_rank_order, rounds_once):
    @plait.algorithm(plait.Reduce, chunks=1, name="direct")
    def written(p):
        spare = iter(range(9))

        def value(node):
            if isinstance(node, int):
                return p.chunk(node, INPUT, 0)
            return p.reduce([*map(value, node)], into=p.chunk(1, SCRATCH, next(spare)))

        value(tree).copy(0, OUTPUT, 0)

    verdict = plait.verify(plait.compile(written, 4, channels=2))
    assert (verdict.in_rank_order, verdict.rounds_once) == (in_rank_order, rounds_once)


@pytest.mark.parametrize(
    "composer", [c for c in COMPOSERS if issubclass(c.collective, REDUCTIONS)], ids=label
)
def test_the_proof_from_contracts_claims_no_more_than_the_verifier(composer):
    for hosts in LAYOUTS[:8]:
        topology = Topology(hosts)
        for root in {0, len(hosts) - 1} if composer.collective.has_root else {0}:
            whole = plait.verify(plait.compile(composer, topology, root=root))
            claim = prove(composer.compose(topology, root, root))
            assert claim.in_rank_order <= whole.in_rank_order, (hosts, root)


def test_a_hierarchy_has_the_order_only_where_it_has_one_level():
    two_shot = algorithms.get("all_reduce", "hierarchical_two_shot")
    assert prove(two_shot.compose(Topology((0, 1, 2, 3)), 0, 0)).in_rank_order
    assert not prove(two_shot.compose(PAIRS, 0, 0)).in_rank_order


@pytest.mark.parametrize("relay", RELAYS, ids=label)
def test_a_relay_written_out_adds_once_in_rank_order(relay):
    rng = random.Random(0)
    for hosts in LAYOUTS:
        root = rng.randrange(len(hosts)) if relay.collective.has_root else 0
        channels = 2 if len(hosts) < 6 else 1
        verdict = plait.verify(plait.compile(relay, Topology(hosts), root=root, channels=channels))
        assert verdict.in_rank_order and verdict.rounds_once
        assert verdict.same_bits and verdict.in_place


@pytest.mark.parametrize("fold", SEGMENTED_FOLDS, ids=label)
def test_a_segmented_fold_written_out_adds_in_rank_order(fold):
    for ranks in (1, 2, 5, 64, 65, 130)[: 3 if fold.collective is plait.ReduceScatter else None]:
        topology = Topology(tuple(rank // 3 for rank in range(ranks)))
        for root in {0, ranks // 2, ranks - 1} if fold.collective.has_root else {0}:
            verdict = plait.verify(plait.compile(fold, topology, root=root))
            assert verdict.in_rank_order and verdict.same_bits and verdict.in_place


def inward(relay):
    return tuple(filter(relay.carries_inputs, relay.phases))


def outward(relay):
    return relay.phases[len(inward(relay)) :]


def of(collective, name, rank):
    return algorithms.get(collective, name).compose(PAIRS, 0, rank)


@pytest.mark.parametrize(
    "fault",
    [
        lambda own, r: {"phases": inward(own)},
        lambda own, r: {"phases": inward(own) + outward(of("all_reduce", "relay_gather", r))},
        lambda own, r: {"phases": inward(own) + outward(of("reduce", "relay", r))},
        lambda own, r: {"phases": inward(of("all_reduce", "relay_gather", r)) + outward(own)},
        lambda own, r: {"phases": of("reduce_scatter", "hierarchical", r).phases + outward(own)},
        lambda own, r: {"phases": inward(own)[:1] + outward(own)},
        lambda own, r: {"addition": None},
        lambda own, r: {"addition": own.addition._replace(stage=1)},
        lambda own, r: {"addition": own.addition._replace(stage=1 << 20)},
        lambda own, r: {"addition": own.addition._replace(owner=0)},
        lambda own, r: {"collective": plait.AllToAll(4)},
    ],
)
def test_a_relay_whose_parts_do_not_meet_is_refused(fault):
    right = [of("all_reduce", "relay", rank) for rank in range(4)]
    wrong = [replace(own, **fault(own, rank)) for rank, own in enumerate(right)]
    expand(right.__getitem__, 1)
    with pytest.raises(plait.VerificationError):
        expand(wrong.__getitem__, 1)


def test_a_fold_crosses_between_two_hosts_once_each_way():
    sent = messages(plait.compile(algorithms.get("all_reduce", "fold"), 4))
    assert {pair: n for pair, n in sent.items() if min(pair) < 2 <= max(pair)} == {
        (1, 2): 1,
        (2, 1): 1,
    }


@pytest.mark.parametrize("collective", ["all_reduce", "reduce", "reduce_scatter"])
@pytest.mark.parametrize("rounding", Rounding)
def test_the_planner_considers_only_what_has_the_order(collective, rounding):
    wanted = Constraints(channels=1, rounding=rounding, in_rank_order=True)
    for hosts in LAYOUTS[:8]:
        root = len(hosts) // 2 if collective == "reduce" else 0
        found = find_candidates(collective, Topology(hosts), root, wanted, Cpu())
        assert found
        for verdict in (plait.verify(each.schedule) for each in found):
            assert verdict.in_rank_order and (verdict.rounds_once or rounding == Rounding.ANY)


def test_a_tuning_table_cannot_bring_in_another_order_or_hide_a_fold():
    timings = Timings([16, 1 << 30], {"ring simple 1": [1, 1], "two_shot simple 1": [9, 9e9]})

    def longest(**constraints):
        rows = table("all_reduce", PAIRS, 0, Constraints(**constraints), Cpu(timings))
        return next(best for length, best in rows if length >= 1 << 26).choice.algorithm

    assert (longest(), longest(in_rank_order=True)) == ("ring", "fold")


@pytest.mark.parametrize("collective", ["all_reduce", "reduce", "reduce_scatter"])
def test_one_rank_of_a_thousand_plans_a_narrow_sum_without_the_others(collective):
    topology = Topology(tuple(rank // 8 for rank in range(1024)))
    wanted = Constraints(rounding=Rounding.SELDOM, in_rank_order=True)
    best = table(collective, topology, 0, wanted, Cpu())[-1][1]
    assert 0 < sum(map(len, best.plan(77).lanes)) < 16 * 1024
    assert "schedule" not in vars(best) | vars(best.source)
