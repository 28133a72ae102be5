"""Which calls a loader picks a written file for, and what it makes of their counts."""

import random
import re
from pathlib import Path

import pytest

import plait
from plait.language.collectives import Broadcast, Gather, Reduce, Scatter
from plait.language.schedule import MscclAttributes
from tests.unit.formats.files import algo, block, exchange, step
from tests.unit.formats.machine import fault_of, is_picked
from tests.unit.formats.test_writing import heading

RELEASED = Path(__file__).parent / "released"  # As version 27338a6 wrote them. Never write again.
COUNTS = [*range(1, 50), *(3 << k for k in range(5, 36))]
ROOTED = [
    (collective, dialect)
    for collective in ("reduce", "broadcast", "gather", "scatter")
    for dialect in ("msccl", "azure", "rccl")
    if dialect != "msccl" or collective in ("reduce", "broadcast")
]


def direct(collective, ranks=3, root=0):
    return plait.algorithms.get(collective, "direct").trace(ranks, root=root)


def picked(text):
    return [count for count in COUNTS if is_picked(text, count)]


@pytest.mark.parametrize("dialect", ["azure", "rccl"])
@pytest.mark.parametrize("collective", ["gather", "scatter"])
def test_a_gather_or_scatter_is_measured_by_one_ranks_block(loaded, collective, dialect):
    options = {"instances": 2, "min_bytes": 25, "max_bytes": 44}
    text = plait.to_xml(direct(collective, root=1), dialect, **options)
    assert heading(text)["nchunksperloop"] == "2" and fault_of(text, random.Random(0), 1) is None
    assert picked(text) == [10, 12, 14]  # The root's arrays of 30, 36 and 42 bytes.
    back = loaded(text)
    assert (back.collective.parts, back.terms[3:]) == (2, (27, 42))


def test_a_window_shorter_than_one_byte_of_each_block_is_not_taken_for_no_end():
    assert picked(plait.to_xml(direct("gather"), "rccl", max_bytes=2)) == []


@pytest.mark.parametrize(("collective", "dialect"), ROOTED)
def test_a_rooted_file_is_picked_only_if_its_author_asks(saved, collective, dialect):
    text = plait.to_xml(direct(collective, root=2), dialect)
    report = plait.check(saved(text))
    assert picked(text) == [] and report.is_safe and report.schedule.collective.root == 2
    assert "picked by a loader: never" in str(report)
    assert plait.to_xml(report.schedule, dialect) == text

    asked = plait.to_xml(report.schedule, dialect, min_bytes=0)
    assert picked(asked)[:60] == COUNTS[:60]
    [hazard] = plait.check(saved(asked)).hazards
    assert "right only for root 2" in hazard and plait.check(saved(asked), root=2).is_safe


def test_one_rank_has_only_one_root(saved):
    text = plait.to_xml(direct("broadcast", 1), "rccl")
    assert picked(text) == COUNTS and plait.check(saved(text)).is_safe


def test_a_send_is_for_one_peer(saved):
    facts = {"coll": "send", "inplace": 0, "outofplace": 1, "minBytes": 0, "maxBytes": 0}
    text = algo([block(step("s"), send=1)], [block(step("r", dst="o0"), recv=0)], **facts)
    report = plait.check(saved(text))
    assert "whatever a call's peer is" in report.hazards[0]
    assert picked(plait.to_xml(report.schedule, "rccl")) == []


@pytest.mark.parametrize(
    ("name", "collective", "attributes", "steps"),
    [
        ("gather", Gather(3, 1), MscclAttributes(True, True), 5),
        ("scatter", Scatter(3, 2, parts=2), MscclAttributes(True, True, "Simple", 96, 6000), 10),
        ("reduce", Reduce(3, 2), MscclAttributes(True, False, "Simple", 0, (1 << 40) - 1), 8),
        ("broadcast", Broadcast(3, 1), MscclAttributes(True, True, "LL"), 5),
    ],
)
def test_a_released_file_keeps_its_meaning_and_is_mended_by_writing_it_again(
    saved, name, collective, attributes, steps
):
    schedule = plait.load(path := RELEASED / f"{name}.xml")
    assert (schedule.collective, schedule.terms) == (collective, attributes)
    assert len(list(schedule.steps())) == steps

    report = plait.check(path, root=collective.root)
    is_too_short = any("chunks are too short" in hazard for hazard in report.hazards)
    assert report.is_right and is_too_short == (name in ("gather", "scatter"))
    assert not plait.check(path).is_safe

    text = plait.to_xml(schedule, "azure")
    again = plait.check(saved(text))
    assert again.is_safe and again.schedule.lanes == schedule.lanes
    assert picked(text) == [] and fault_of(text, random.Random(0), collective.root) is None


def test_msccl_gets_an_all_to_all_that_is_right_out_of_place_whatever_it_says(saved, loaded):
    def rank(peer):
        place = f"i{peer}"
        return [block(step("s", place), step("r", dst=place), send=peer, recv=peer)]

    swap = algo(rank(1), rank(0), chunks=2, coll="alltoall")
    assert "runs every alltoall out of place" in plait.check(saved(swap)).hazards[0]
    for source in (loaded(swap), direct("all_to_all")):
        text = plait.to_xml(source, in_place=True)
        assert plait.check(saved(text)).is_safe and loaded(text).terms.in_place
        assert fault_of(text.replace('inplace="1"', 'inplace="0"'), random.Random(0)) is None


def test_msccl_is_not_made_to_allocate_scratch_for_calls_of_any_size(loaded):
    program = plait.algorithms.get("all_reduce", "one_shot").trace(4)
    text = plait.to_xml(program)
    assert re.search('s_chunks="[1-9]', text) and heading(text)["maxBytes"] == str(128 << 20)
    assert heading(plait.to_xml(program, max_bytes=1 << 30))["maxBytes"] == str((1 << 30) + 1)
    with pytest.raises(ValueError, match="the limit on scratch"):
        plait.to_xml(program, min_bytes=1 << 30)
    assert picked(plait.to_xml(loaded(exchange(1, maxBytes=1 << 40)))) == COUNTS


def test_a_file_that_can_block_is_mended_by_writing_it_again(saved, loaded):
    for dialect in ("msccl", "azure", "rccl"):
        for chunks in (3, 40, 70):
            text = plait.to_xml(loaded(exchange(chunks)), dialect)
            assert plait.check(saved(text), dialect=dialect).warnings == []


@pytest.mark.parametrize("dialect", ["msccl", "azure", "rccl"])
def test_a_file_that_a_loader_would_run_wrongly_is_refused_or_never_picked(loaded, dialect):
    far = loaded(algo([block(step("cpy", "i0", "s32768"))], scratch=32769, maxBytes=1024))
    with pytest.raises(ValueError, match="the limit on an offset is 32767"):
        plait.to_xml(far, dialect)
    assert picked(plait.to_xml(far, dialect, limits=False)) == []
