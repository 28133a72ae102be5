"""Hierarchies: written out for all ranks, they must satisfy the verifier of ordinary schedules."""

import random
from collections import Counter
from dataclasses import replace

import pytest

import plait
from plait.algorithms.hierarchical import COMPOSERS
from plait.algorithms.ordered import RELAYS
from plait.compiler.composition_binding import whole_schedule
from plait.compiler.expansion import expand, prove
from plait.language.bundles import EMPTY, Bundle
from plait.language.schedule import Wire
from plait.topology import Topology

LAYOUTS = [
    (0,),
    (0, 0),
    (0, 1),
    (0, 0, 1, 1),
    (0, 1, 0, 1, 1),
    (0, 0, 0, 1),
    (0, 0, 0, 0, 0, 1, 1, 2, 2, 2),
    tuple(range(7)),
    tuple(range(19)),
    (0,) * 17 + (1, 1),
]


def label(composer):
    return f"{composer.collective.name}-{composer.name}"


def check(composer, topology, rng):
    root = rng.randrange(topology.ranks) if composer.collective.has_root else 0
    channels = rng.choice([1, 2]) if topology.ranks < 8 else 1
    verdict = plait.verify(plait.compile(composer, topology, root=root, channels=channels))
    assert verdict.same_bits and verdict.in_place
    for rank in range(topology.ranks):  # All refuse an average of integers, or none does.
        assert verdict.rounds_once == prove(composer.compose(topology, root, rank)).rounds_once


@pytest.mark.parametrize("composer", COMPOSERS, ids=label)
def test_every_hierarchy_is_right_on_any_layout(composer):
    for hosts in LAYOUTS:
        check(composer, Topology(hosts), random.Random(len(hosts)))


@pytest.mark.slow
def test_random_layouts(soak):
    for seed in range(40 * soak):
        rng = random.Random(seed)
        ranks = rng.randint(2, 36)
        count = rng.choice([2, 3, 6, 20, 100])
        hosts, nodes = (tuple(rng.choices(range(n), k=ranks)) for n in (count, 2))
        check(rng.choice(COMPOSERS), Topology(hosts, nodes=nodes), rng)


def messages(schedule):
    return Counter(
        (site.rank, target.peer)
        for site, step in schedule.steps()
        for target in step.targets
        if isinstance(target, Wire)
    )


@pytest.mark.parametrize("hosts", [(0, 0, 1, 1), (0, 1, 1, 1), (0, 0, 0, 1, 1)])
def test_each_byte_crosses_between_two_hosts_once_each_way(hosts):
    schedule = plait.compile(plait.algorithms.get("all_reduce", "hierarchical"), Topology(hosts))
    sent = messages(schedule)
    for way in ((0, 1), (1, 0)):
        crossing = sum(n for (a, b), n in sent.items() if (hosts[a], hosts[b]) == way)
        assert crossing == schedule.collective.parts


@pytest.mark.parametrize("collective", ["all_gather", "all_to_all"])
def test_a_butterfly_talks_to_few_peers(collective):
    butterfly = plait.algorithms.get(collective, "butterfly")
    phases = butterfly.compose(Topology(tuple(range(256))), 0, 5).phases
    assert [len(phase.group) for phase in phases] == [4] * 4


def changed(phase, ranks, rng):
    """What takes the phase's place."""
    group, bundles, held = list(phase.group), list(phase.bundles), list(phase.contributors)
    fault = rng.randrange(6)
    if fault == 0:
        return []
    if fault == 1:
        return [phase, phase._replace(stage=phase.stage + rng.choice([-2.5, 0.5, 1.5]))]
    if fault == 2:
        return [phase._replace(stage=rng.choice([-1, 0.5, 1.5, 1023.5, 5000]))]
    if fault == 3:
        group[rng.randrange(len(group))] = rng.randrange(ranks)
    elif fault == 4 and held:
        held[rng.randrange(len(held))] ^= 1 << rng.randrange(ranks)
    else:
        rows, columns = rng.choice(bundles)
        choices = [EMPTY, Bundle(rows, columns), Bundle(rows, columns >> 1)]
        bundles[rng.randrange(len(bundles))] = rng.choice(choices)
    return [phase._replace(group=(*group,), bundles=(*bundles,), contributors=(*held,))]


def damaged(views, rng):
    """All ranks see the same damage, so that comparing notes does not find it."""
    phases = list(dict.fromkeys(phase for view in views for phase in view.phases))
    phases += changed(phases.pop(rng.randrange(len(phases))), len(views), rng)
    phases.sort(key=lambda phase: phase.stage)
    return [replace(v, phases=tuple(p for p in phases if v.rank in p.group)) for v in views]


@pytest.mark.parametrize("composers", [COMPOSERS, RELAYS], ids=["hierarchies", "relays"])
def test_the_ranks_own_proofs_pass_no_wrong_composition(composers, soak):
    composers = [each for each in composers if "pairwise" not in each.name]
    refused = 0
    for seed in range(400 * soak):
        rng = random.Random(seed)
        topology, composer = Topology(rng.choice(LAYOUTS[3:7])), rng.choice(composers)
        views = damaged([composer.compose(topology, 0, r) for r in range(topology.ranks)], rng)
        try:
            whole = whole_schedule(views.__getitem__)
        except plait.VerificationError:
            refused += 1
            continue
        assert plait.verify(whole).same_bits, seed
    assert refused > 200 * soak


def test_members_that_state_a_phase_differently_are_refused():
    composer, topology = plait.algorithms.get("all_gather", "hierarchical"), Topology((0, 0, 1, 1))
    views = [composer.compose(topology, 0, rank) for rank in range(4)]
    first, *others = views[2].phases
    views[2] = replace(views[2], phases=(first._replace(channel=3), *others))
    with pytest.raises(plait.VerificationError, match="rank 2 does not have the phase"):
        expand(views.__getitem__, 0)
