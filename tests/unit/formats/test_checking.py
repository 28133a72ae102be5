"""One small file for each way to be wrong, and for each warning."""

import pytest

import plait
from plait.compiler.verifier.races import Precedence
from tests.support import public
from tests.unit.formats.files import (
    algo,
    block,
    exchange,
    long_step,
    nop,
    one_by_one,
    step,
    there_and_back,
)

SEND, RECEIVE = step("s"), step("r")
TO_1, FROM_1, BOTH = {"send": 1}, {"recv": 1}, {"send": 1, "recv": 1}
CLEAN = there_and_back()

# With the fault, the line, and a part of the message.
WRONG = {
    "sum not stored": (
        CLEAN.replace("rrcs", "rrs"),
        "result",
        None,
        "without the contribution of rank 0",
    ),
    "nothing added": (CLEAN.replace("rrcs", "rcs"), "result", 5, "never read, and is overwritten"),
    "added twice": (
        there_and_back(block(SEND, step("rrc"), **BOTH)),
        "result",
        5,
        "first counted twice",
    ),
    "input written": (there_and_back(inplace=0), "input", 5, "overwrites input[0]"),
    "one of two modes": (there_and_back(outofplace=1), "input", 5, "out of place"),
    "scratch unwritten": (
        there_and_back(block(step("s", "s0"), RECEIVE, **BOTH), scratch=1),
        "unwritten",
        4,
        "scratch[0]",
    ),
    "scratch too short": (
        there_and_back(block(step("s", "s0"), RECEIVE, **BOTH)),
        "malformed",
        4,
        "s_chunks is 0",
    ),
    "range too long": (
        exchange(2).replace('srcoff="0"', 'srcoff="1"', 1),
        "malformed",
        4,
        "no input[1:3]",
    ),
    "counts differ": (
        exchange(2).replace('cnt="2"', 'cnt="1"', 1),
        "malformed",
        11,
        "another number of chunks",
    ),
    "receive first": (there_and_back(block(RECEIVE, SEND, **BOTH)), "deadlock", 4, "waits for"),
    "full connection": (one_by_one(3), "deadlock", 6, "room for 2 messages"),
    "full of cells": (one_by_one(9, proto="LL"), "deadlock", 12, "room for 8 messages"),
    "never published": (
        there_and_back(block(SEND, **TO_1), block(step("r", after=(0, 0)), **FROM_1)),
        "deadlock",
        7,
        'hasdep="1"',
    ),
    "a nop never publishes": (
        there_and_back(
            block(SEND, nop(hasdep=1), **TO_1), block(step("r", after=(0, 1)), **FROM_1)
        ),
        "deadlock",
        8,
        "for ever",
    ),
    "an idle nop shifts the numbers": (
        there_and_back(
            block(nop(), step("s", hasdep=1), **TO_1), block(step("r", after=(0, 1)), **FROM_1)
        ),
        "deadlock",
        8,
        "for ever",
    ),
    "published too late": (
        there_and_back(block(SEND, step("r", hasdep=1), **BOTH), block(step("re", after=(0, 0)))),
        "result",
        8,
        "more than once",
    ),
    "race": (
        algo(*([block(SEND, send=p), block(step("rrc"), recv=p)] for p in (1, 0))),
        "race",
        15,
        "either may come first",
    ),
    "shared connection": (
        there_and_back(block(SEND, RECEIVE, **BOTH), block(SEND, **TO_1)),
        "race",
        8,
        "may swap",
    ),
    "no peer": (there_and_back(block(SEND, RECEIVE, **TO_1)), "malformed", 5, 'recv="-1"'),
    "own peer": (there_and_back(block(SEND, send=0)), "malformed", 3, "rank 0 is not a peer"),
    "lost rank": (there_and_back(ngpus=3), "malformed", 1, "no <gpu> for rank 2"),
    "rank twice": (
        CLEAN.replace('<gpu id="1"', '<gpu id="0"'),
        "malformed",
        8,
        "line 2 has id 0 too",
    ),
    "gap in ids": (CLEAN.replace('<tb id="0"', '<tb id="1"'), "malformed", 3, "not 1"),
    "negative wait": (
        there_and_back(
            block(step("s", hasdep=1), **TO_1), block(step("r", after=(0, -1)), **FROM_1)
        ),
        "malformed",
        7,
        "step -1",
    ),
    "uneven": (there_and_back(coll="allgather"), "malformed", 1, "multiple of 2"),
}


@pytest.mark.parametrize(("text", "fault", "line", "message"), WRONG.values(), ids=WRONG)
def test_a_wrong_file_gets_its_fault_and_line(saved, text, fault, line, message):
    report = plait.check(path := saved(text))
    assert not report.is_right and report.error.fault == fault and message in str(report)
    assert line is None or str(report).startswith(f"{path}:{line}: mine is wrong")
    assert len(str(report).splitlines()) < 12
    with pytest.raises(plait.VerificationError):
        plait.load(path)


RIGHT = {
    "ordered by messages alone": there_and_back(block(SEND, **TO_1), block(RECEIVE, **FROM_1)),
    "a trailing nop does nothing": there_and_back(block(SEND, RECEIVE, nop((0, 5)), **BOTH)),
    "many chunks are one message": long_step(40),
    "two messages fit": one_by_one(2),
    "eight fit in cells": one_by_one(8, proto="LL128"),
    "ignored fields": there_and_back(block(step("s", "i0", "s99"), step("r", "o-7"), **BOTH)),
    "a + b is b + a": exchange(1),
}


@pytest.mark.parametrize("text", RIGHT.values(), ids=RIGHT)
def test_a_right_file_gets_no_warning(saved, text):
    report = plait.check(saved(text))
    assert report.is_right and report.warnings == []


def own_first(p):
    for rank in p.ranks:
        inputs = [p.chunk((rank + hop) % p.size, plait.INPUT, 0) for hop in p.ranks]
        p.reduce(inputs, into=p.chunk(rank, plait.OUTPUT, 0))


def padded(*steps, **attributes):
    return there_and_back(block(SEND, RECEIVE, *steps, **BOTH), scratch=40_000, **attributes)


LATER = {"outofplace": 0, "minBytes": 0, "maxBytes": 0}
COPY = step("cpy", "i0", "s0")
WARNED = {
    "order": (
        plait.to_xml(plait.algorithm(plait.AllReduce, chunks=1)(own_first).trace(3)),
        "different orders",
    ),
    "custom": (there_and_back(coll="custom"), "its result is not checked"),
    "numbering": (CLEAN.replace('s="1" type', 's="5" type'), 'line 5 has s="5"'),
    "cnt": (exchange(72), "the limit on cnt is 71"),
    "steps": (padded(*[COPY] * 255), "steps in a thread block is 256"),
    "later steps": (
        padded(*[COPY] * 63, **LATER),
        "Azure's MSCCL would refuse it: the limit on steps",
    ),
    "fused": (there_and_back(**LATER), "RCCL would refuse it: it takes no fused steps"),
    "blocks": (
        there_and_back(block(SEND, RECEIVE, **BOTH), *[block()] * 216),
        "thread blocks is 216",
    ),
    "channels": (there_and_back(nchannels=33), "the limit on channels is 32"),
    "nchannels": (CLEAN.replace('chan="0"', 'chan="1"'), "chan goes up to 1"),
    "peers": (
        there_and_back(block(SEND, RECEIVE, **BOTH), *[block(send=1)] * 32),
        "sending thread blocks",
    ),
    "offset": (padded(step("cpy", "i0", "s32768")), "an offset is 32767"),
    "sizes": (there_and_back(sizes=(2, 0)), "contradicts nchunksperloop"),
    "attributes": (there_and_back(outofplace=0), "lacks minBytes, maxBytes"),
    "spelling": (algo([], coll="reducescatter"), 'no coll="reducescatter"'),
    "nop": (
        there_and_back(block(step("s", hasdep=1), **TO_1), block(nop((0, 0)), RECEIVE, **FROM_1)),
        "follows a nop",
    ),
    "merge": (padded(COPY, *[step("re", "i0", "s0")] * 17), "only for up to 16"),
    "blocking": (exchange(3), "may then block for ever"),
    "scratch": (there_and_back(scratch=1, maxBytes=1 << 40), "it would allocate 1 TiB"),
    "bounds": (there_and_back(sizes=(0, 1)), "beyond the sizes"),
}


@pytest.mark.parametrize(("text", "warning"), WARNED.values(), ids=WARNED)
def test_a_right_file_with_a_warning(saved, text, warning):
    report = plait.check(saved(text))
    assert report.is_right and warning in "\n".join(report.warnings)


def test_warnings_are_for_the_dialect_that_is_asked_for(saved):
    [warning] = plait.check(saved(CLEAN), dialect="RCCL").warnings
    assert "lacks outofplace" in warning and "no fused steps" in warning
    with pytest.raises(ValueError, match="choose from msccl, azure, rccl"):
        plait.check(saved(CLEAN), dialect="nccl")


def test_a_topology_allows_only_its_links(saved):
    path = saved(plait.to_xml(plait.algorithms.get("all_reduce", "ring").trace(4)))
    assert plait.check(path, topology=plait.topology.ring(4)).is_right
    error = plait.check(path, topology=plait.topology.line(4)).error
    assert error.fault == "link" and "no link from rank 3 to rank 0" in str(error)
    assert "4 ranks" in str(plait.check(path, topology=plait.topology.ring(5)).error)
    with pytest.raises(plait.VerificationError, match="no link from rank 3 to rank 0"):
        plait.compile(plait.algorithms.get("all_gather", "ring"), plait.topology.line(4))


@pytest.mark.parametrize("collective", ["reduce", "broadcast", "gather", "scatter"])
def test_the_root_is_found(loaded, collective):
    for name in plait.algorithms.names(collective):
        for root in range(4):
            schedule = plait.compile(plait.algorithms.get(collective, name), 4, root=root)
            text = plait.to_xml(schedule, "azure")
            assert loaded(text).collective.root == root
        with pytest.raises(plait.VerificationError):
            loaded(text, root=0)


def test_the_root_is_found_where_every_rank_hears_from_all(loaded):
    program = plait.algorithms.get("reduce", "two_shot").trace(12, root=11)
    assert loaded(plait.to_xml(program)).collective.root == 11


def test_steps_behind_one_wait_do_not_each_search_back_to_it(saved, monkeypatch):
    searches, search = [], Precedence._reach
    monkeypatch.setattr(Precedence, "_reach", lambda *a: searches.append(0) or search(*a))
    writes = [step("cpy", "i0", f"s{k}", hasdep=int(k == 99)) for k in range(100)]
    reads = [step("cpy", f"s{k}", "s100", after=(-1, -1) if k else (0, 99)) for k in range(100)]
    assert plait.check(saved(algo([block(*writes), block(*reads)], scratch=101))).is_right
    assert len(searches) == 1


@public.needs_data
def test_published_and_faulty_files_get_their_known_verdicts():
    known = public.verdicts()
    reports = {path: plait.check(path) for path in known}
    assert {path: report.is_right for path, report in reports.items()} == known
    assert {path: report.is_safe for path, report in reports.items()} == known
    assert len(known) > 20
    warned = {path.name: "".join(report.warnings) for path, report in reports.items()}
    assert "cnt is 71" in warned["count-over-limit.xml"] and not warned["two-ranks.xml"]
    assert "different orders" in warned["azure-ndv4-ap-1pass.xml"]
