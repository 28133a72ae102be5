"""Right files that a loader takes, and can hang on or get wrong."""

import random

import pytest

import plait
from plait.msccl import AllGather, Buffer, Collective, MSCCLProgram, chunk, fully_connected
from plait.msccl.language import Chunk
from tests.unit.formats.files import algo, block, exchange, nop, step, there_and_back
from tests.unit.formats.machine import fault_of

LATER = {"outofplace": 0, "minBytes": 0, "maxBytes": 0}
COPY, ADD = step("cpy", "i0", "s0"), step("re", "i0", "s0")


def alone(*steps, others=(), scratch=2, **attributes):
    """An all-reduce on one rank, which is right whatever happens in scratch."""
    return algo([block(*steps), *others], scratch=scratch, **attributes)


def reduce_through_an_output():
    return algo(
        [block(step("rrc", "i0", "o0"), recv=1)],
        [block(step("cpy", "i0", "o0"), step("s", "o0"), send=0)],
        coll="reduce",
        inplace=0,
    )


def late_wait():
    """The second addition needs a chunk that another thread block writes."""
    adds = step("re", "s0", "s2"), nop((1, 0)), step("re", "s1", "s2")
    other = block(step("cpy", "i0", "s1", hasdep=1))
    return alone(COPY, step("cpy", "i0", "s2"), *adds, others=[other], scratch=3)


def waits_for(depid, **attributes):
    others = [*[block()] * (depid - 1), block(step("cpy", "i0", "s1", hasdep=1))]
    return alone(step("cpy", "s1", "s0", after=(depid, 0)), others=others, **attributes)


TWO = step("cpy", "i0", "s0", cnt=2), step("re", "i0", "s0", cnt=2)
HAZARDS = {
    "full connection": (exchange(3), "block for ever"),
    "long run": (alone(COPY, *[ADD] * 17), "may merge the step on line 21"),
    "uneven run": (alone(*TWO, ADD, chunks=2), "may merge the step on line 6"),
    "run across a nop": (alone(*TWO, nop(), ADD, chunks=2), "may merge the step on line 7"),
    "wait within a run": (late_wait(), "may merge the step on line 8"),
    "run reads its sum": (
        alone(COPY, step("cpy", "i0", "s1"), step("re", "s1", "s0"), step("re", "s0", "s0")),
        "may merge the step on line 7",
    ),
    "offset": (alone(step("cpy", "i0", "s32768"), scratch=32769), "an offset is 32767"),
    "later offset": (alone(step("cpy", "i0", "s32768"), scratch=32769, **LATER), "an offset"),
    "depid": (waits_for(128), "depid is 127"),
    "later depid": (waits_for(128, **LATER), "depid is 127"),
    "unconnected channel": (there_and_back().replace('chan="0"', 'chan="1"'), "goes up to 1"),
    "octal": (alone(step("cpy", "i0", "s010"), scratch=11), 'reads dstoff="010" as another'),
    "letter case": (there_and_back().replace("<step", "<Step", 1), "skips the <Step> on line 4"),
    "absent output": (reduce_through_an_output(), "rank 1 uses its output"),
    "reserved name": (
        alone(step("cpy", "i0", "o0"), coll="alltoall", inplace=0, name="2D"),
        "MSCCL runs its own",
    ),
}


@pytest.mark.parametrize(("text", "hazard"), HAZARDS.values(), ids=HAZARDS)
def test_a_hazard_makes_a_right_file_unsafe(saved, text, hazard):
    report = plait.check(saved(text), root=0 if 'coll="reduce"' in text else None)
    [found] = report.hazards
    assert report.is_right and not report.is_safe and hazard in found and found in report.warnings
    assert "unsafe under a loader" in str(report)


SAFE = {
    "run of 16": alone(COPY, *[ADD] * 16),
    "run broken by hasdep": alone(TWO[0], step("re", "i0", "s0", 2, hasdep=1), ADD, chunks=2),
    "last depid": waits_for(127),
    "small octal": alone(step("cpy", "i0", "s007"), scratch=8, name="010"),
    "refused, so never run": exchange(72),
}


@pytest.mark.parametrize("text", SAFE.values(), ids=SAFE)
def test_a_near_miss_is_safe(saved, text):
    assert plait.check(saved(text)).is_safe


def test_hazards_are_those_of_the_loader_that_is_asked_for(saved):
    path = saved(exchange(3, **LATER))  # Its steps are fused, which RCCL refuses.
    assert plait.check(path, dialect="rccl").is_safe
    assert not plait.check(path, dialect="azure").is_safe and not plait.check(path).is_safe


def test_steps_that_block_unless_cut_beyond_the_limits_are_refused(saved):
    collective, pair = AllGather(2, 140, True), fully_connected(2)
    with (program := MSCCLProgram("mine", pair, collective, 1, threadblock_policy="manual")):
        for rank in (0, 1):
            chunk(rank, Buffer.input, 0, 140).copy(1 - rank, Buffer.output, 140 * rank, 0, 0)
    with pytest.raises(ValueError, match="the limit on steps in a thread block is 256"):
        program.generate_xml()
    [warning] = plait.check(saved(program.generate_xml(limits=False))).warnings
    assert "would refuse it" in warning


def test_a_sum_that_is_added_to_itself_is_kept_from_merging(saved):
    class Doubling(Collective):
        def init_buffers(self):
            return [self._of_one_length([Chunk(0, 0), Chunk(0, 1)])]

    with (program := MSCCLProgram("mine", fully_connected(1), Doubling(1, 2, True), 1)):
        total = chunk(0, Buffer.input, 0).reduce(chunk(0, Buffer.input, 1))
        total.reduce(total)
    text = program.generate_xml()
    assert plait.check(saved(text)).is_safe and text.count('type="re"') == 2
    assert fault_of(text, random.Random(0), wanted={(0, 0): {(0, 0): 2, (0, 1): 2}}) is None
