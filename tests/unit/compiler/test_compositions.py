"""Hierarchies: written out for all ranks, they must satisfy the verifier of ordinary schedules."""

import random
from collections import Counter
from dataclasses import replace

import pytest

import plait
from plait.algorithms.hierarchical import COMPOSERS
from plait.algorithms.ordered import RELAYS
from plait.compiler.expansion import expand
from plait.compiler.verifier.phases import check_phases
from plait.language.composition import EMPTY, Bundle
from plait.language.schedule import Schedule, Wire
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
    assert verdict.rounds_once == expand(composer.compose(topology, root, root)).rounds_once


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
    phases = butterfly.compose(Topology(tuple(range(256))), 0, 5).own_phases()
    assert [len(phase.group) for phase in phases] == [4] * 4


def damaged(composition, rng):
    phases = list(composition.phases)
    at = rng.randrange(len(phases))
    group, bundles = list(phases[at].group), list(phases[at].bundles)
    fault = rng.randrange(6)
    if fault == 0:
        del phases[at]
    elif fault == 1:
        phases.insert(rng.randrange(len(phases)), phases[at])
    elif fault == 2:
        phases.insert(rng.randrange(len(phases)), phases.pop(at))
    elif fault == 3:
        group[rng.randrange(len(group))] = rng.randrange(composition.collective.ranks)
        phases[at] = phases[at]._replace(group=tuple(group))
    else:
        rows, columns = rng.choice(bundles)
        bundles[rng.randrange(len(bundles))] = rng.choice(
            [EMPTY, Bundle(rows, columns), Bundle(rows, columns >> 1)]
        )
        phases[at] = phases[at]._replace(bundles=tuple(bundles))
    return replace(composition, phases=tuple(phases))


@pytest.mark.parametrize("composers", [COMPOSERS, RELAYS], ids=["hierarchies", "relays"])
def test_the_proof_from_contracts_passes_no_wrong_composition(composers, soak):
    # All ranks share one damaged list of phases, where a pairwise exchange has one for each.
    composers = [each for each in composers if "pairwise" not in each.name]
    refused = 0
    for seed in range(400 * soak):
        rng = random.Random(seed)
        topology = Topology(rng.choice(LAYOUTS[3:7]))
        composition = damaged(rng.choice(composers).compose(topology, 0, 0), rng)
        views = [replace(composition, rank=rank) for rank in range(topology.ranks)]
        try:
            for view in views:
                check_phases(view)
        except plait.VerificationError:
            refused += 1
            continue
        lanes = tuple(expand(view).lanes for view in views)
        plait.verify(Schedule(f"seed {seed}", composition.collective, lanes))
    assert refused > 200 * soak
