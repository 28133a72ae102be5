"""Each dialect's form, and its loader's limits."""

import random
import re

import pytest

import plait
from tests.support import public
from tests.unit.formats.files import exchange, there_and_back
from tests.unit.formats.machine import fault_of


def traced(collective, name, ranks):
    return plait.algorithms.get(collective, name).trace(ranks)


def heading(text):
    return dict(re.findall(r'(\w+)="(.*?)"', text.splitlines()[0]))


@pytest.mark.parametrize(
    ("dialect", "coll", "outofplace", "most", "types"),
    [
        ("msccl", "reduce_scatter", None, "4097", {"s", "rrs", "rrc"}),
        ("azure", "reducescatter", "1", "4096", {"s", "rrs", "rrc"}),
        ("rccl", "reducescatter", "1", "4096", {"s", "r", "re", "cpy"}),
    ],
)
def test_each_dialect_has_its_own_words(loaded, dialect, coll, outofplace, most, types):
    program = traced("reduce_scatter", "ring", 4)
    text = plait.to_xml(program, dialect, protocol="ll", min_bytes=8, max_bytes=4096)
    facts = heading(text)
    assert (facts["coll"], facts.get("outofplace"), facts["maxBytes"]) == (coll, outofplace, most)
    assert set(re.findall(r'type="(\w+)"', text)) == types
    assert loaded(text).terms[2:] == ("LL", 8, 4096)


@pytest.mark.parametrize("dialect", ["msccl", "azure", "rccl"])
@pytest.mark.parametrize(
    ("collective", "name", "ranks"), [("all_reduce", "ring", 40), ("all_to_all", "direct", 40)]
)
def test_channels_are_added_to_stay_within_the_limits(saved, dialect, collective, name, ranks):
    report = plait.check(saved(plait.to_xml(traced(collective, name, ranks), dialect)))
    assert report.is_right and report.refusals[dialect] == []


def test_many_peers_are_spread_over_channels():
    assert heading(plait.to_xml(traced("all_to_all", "direct", 40)))["nchannels"] == "2"


@pytest.mark.parametrize(
    ("program", "options", "limit"),
    [
        (("all_to_all", "direct", 66), {"dialect": "rccl"}, "the limit on thread blocks is 64"),
        (("all_reduce", "ring", 2), {"instances": 33}, "the limit on channels is 32"),
        (("gather", "direct", 2), {}, 'it has no coll="gather"'),
    ],
)
def test_what_a_loader_would_refuse_is_refused_with_the_limit(saved, program, options, limit):
    with pytest.raises(ValueError, match=limit):
        plait.to_xml(traced(*program), **options)
    assert plait.check(saved(plait.to_xml(traced(*program), **options, limits=False))).is_right


def test_a_long_sum_is_broken_into_runs_that_a_loader_may_merge(saved):
    report = plait.check(saved(plait.to_xml(traced("reduce", "direct", 24))))
    assert report.verdict.in_rank_order and report.warnings == []


def test_an_all_to_all_can_be_written_in_place():
    text = plait.to_xml(traced("all_to_all", "direct", 3), in_place=True)
    assert heading(text)["inplace"] == "1" and fault_of(text, random.Random(0)) is None


def test_a_loaded_schedule_is_lowered_again_for_other_attributes(loaded):
    text = plait.to_xml(loaded(there_and_back()), in_place=False)
    assert heading(text)["inplace"] == "0" and fault_of(text, random.Random(0)) is None


def test_a_wrong_program_is_never_written():
    @plait.algorithm(plait.AllReduce, chunks=1)
    def keeps_its_own(p):
        for rank in p.ranks:
            p.chunk(rank, plait.INPUT, 0).copy(rank, plait.OUTPUT, 0)

    with pytest.raises(plait.VerificationError, match="without the contribution of rank 1"):
        plait.to_xml(keeps_its_own.trace(2), limits=False)


@pytest.mark.parametrize(
    "options",
    [{"dialect": "nccl"}, {"protocol": "LL64"}, {"instances": 0}, {"min_bytes": 9, "max_bytes": 8}],
)
def test_a_bad_option(loaded, options):
    with pytest.raises(ValueError, match=r"unknown|at least one|no call has"):
        plait.to_xml(loaded(exchange(1)), **options)


@public.needs_data
@pytest.mark.slow
def test_published_files_go_into_every_dialect(loaded):
    for path in (path for path, is_right in public.verdicts().items() if is_right):
        schedule = plait.load(path)
        for dialect in ("msccl", "rccl"):
            back = loaded(text := plait.to_xml(schedule, dialect, limits=False))
            assert plait.verify(back).same_bits == plait.verify(schedule).same_bits, path
            assert dialect != "rccl" or not re.search('type="(rcs|rr)', text)
