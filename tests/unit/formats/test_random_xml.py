"""Plait and two plain interpreters must agree: on what it writes, reads, and makes of either."""

import random
import re
from collections import Counter

import pytest

import plait
from plait.compiler.verifier import analyze
from plait.msccl.lowering import blocking_step
from plait.planner.selection import _for_engine
from tests.unit.compiler import interpreter
from tests.unit.compiler.programs import random_algorithm
from tests.unit.compiler.test_random_schedules import BUILT_IN
from tests.unit.formats.machine import fault_of
from tests.unit.formats.programs import random_program


def random_text(rng):
    """XML of a built-in collective, with its dialect and root."""
    ranks = rng.randint(2, 5)
    algorithm = rng.choice([rng.choice(BUILT_IN), random_algorithm(rng.getrandbits(32), ranks)])
    root = rng.randrange(ranks) * algorithm.collective.has_root
    source = plait.compile(algorithm, ranks, root=root, channels=rng.choice([1, 1, 2]))
    if isinstance(algorithm, plait.Algorithm) and rng.random() < 0.5:
        source = algorithm.trace(ranks, root=root)
    dialects = [
        "azure",
        "rccl",
        *["msccl"] * (algorithm.collective.name not in ("gather", "scatter")),
    ]
    options = {"in_place": rng.choice([None, True, False]), "instances": rng.choice([1, 1, 2])}
    dialect = rng.choice(dialects)
    return plait.to_xml(source, dialect, **options), dialect, root


def test_what_is_written_is_right_and_comes_back_the_same(soak, saved):
    for seed in range(150 * soak):
        rng = random.Random(seed)
        text, dialect, root = random_text(rng)
        assert fault_of(text, rng, root) is None, seed
        report = plait.check(saved(text), dialect=dialect)
        assert report.is_safe and report.refusals[dialect] == [], seed
        assert plait.to_xml(report.schedule, dialect) == text, seed
        for joins in (False, True):
            assert interpreter.fault_of(_for_engine(report.schedule, joins), rng) is None, seed
        found = report.schedule.collective.root
        assert fault_of(plait.to_xml(report.schedule, "rccl", limits=False), rng, found) is None, (
            seed
        )


def test_the_order_of_every_sum_survives_the_round_trip(soak, loaded):
    verdicts = Counter()
    for seed in range(80 * soak):
        rng = random.Random(seed)
        schedule = plait.compile(random_algorithm(seed, ranks := rng.randint(2, 4)), ranks)
        back = loaded(plait.to_xml(schedule, rng.choice(["azure", "rccl"])), root=None)
        facts = {
            (v.same_bits, v.in_rank_order)
            for v in map(plait.verify, (schedule, back, _for_engine(back, True)))
        }
        assert len(facts) == 1, seed
        verdicts[facts.pop()] += 1
    assert len(verdicts) > 1


@pytest.mark.slow
def test_random_mscclang_programs_compute_what_they_say(soak, loaded):
    types = set()
    for seed in range(150 * soak):
        rng = random.Random(seed)
        program, wanted = random_program(seed)
        for dialect in ("msccl", "rccl"):  # RCCL has no custom collectives, but it unfuses.
            text = program.generate_xml(dialect, limits=dialect == "msccl")
            assert fault_of(text, rng, wanted=wanted) is None, seed
            assert plait.to_xml(loaded(text), dialect, limits=False) == text, seed
            types |= set(re.findall(r'type="(\w+)"', text))
        # A file has no table of results, and must keep them all the same when it is lowered again.
        again = plait.to_xml(loaded(text), in_place=rng.random() < 0.7, limits=False)
        assert fault_of(again, rng, wanted=wanted) is None, seed
        assert not blocking_step(program.lower(limits=False)), seed
        # Its contract has the table of results, which the verifier holds the engine's form to.
        assert analyze(_for_engine(program.lower(), True)).values.is_checked, seed
    assert types == {"s", "r", "rcs", "rrc", "rrs", "rrcs", "cpy", "re", "nop"}


def mutant(text, rng):
    lines = text.splitlines()
    at = rng.choice([k for k, line in enumerate(lines) if "<step" in line and "nop" not in line])
    name = rng.choice(
        ["type", "srcbuf", "dstbuf", "srcoff", "dstoff", "cnt", "depid", "deps", "hasdep"]
    )
    old = re.search(f' {name}="(.*?)"', lines[at])[1]
    if name == "type":
        new = rng.choice(["s", "r", "rcs", "rrc", "rrs", "rrcs", "cpy", "re"])
    else:
        new = rng.choice("ios") if "buf" in name else max(int(old) + rng.choice([-1, 1]), -1)
    lines[at] = lines[at].replace(f' {name}="{old}"', f' {name}="{new}"')
    if rng.random() < 0.2:
        lines[0] = lines[0].replace('inplace="0"', 'inplace="1"')
    return "\n".join(lines)


def test_random_mutants_get_the_machines_verdict(soak, saved):
    verdicts = Counter()
    for seed in range(100 * soak):
        rng = random.Random(seed)
        text, _, root = random_text(rng)
        stated = root if re.search('coll="(reduce|broadcast|gather|scatter)"', text) else None
        for _ in range(12):
            changed = mutant(text, rng)
            error, observed = (
                plait.check(saved(changed), root=stated).error,
                fault_of(changed, rng, root),
            )
            assert (error is None) == (observed is None), f"{seed}: {error}, {observed}\n{changed}"
            verdicts[error and error.fault] += 1
    assert set(verdicts) == {None, "malformed", "deadlock", "race", "unwritten", "input", "result"}
