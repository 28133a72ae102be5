"""Files as people save them, and files that cannot be read."""

import re

import pytest

import plait
from plait.msccl.xml import parsing
from tests.unit.formats.files import there_and_back

CLEAN = there_and_back()
LOG = "\x1b[32mINFO\x1b[0m tracing <algo> & more\nRank 0 chunk 1 is incorrect\n"
BOMB = '<!DOCTYPE algo [<!ENTITY a "<algo >aaaa"><!ENTITY b "&a;&a;&a;">]>\n'


def reversed_attributes(tag):
    return f"<{tag[1]} {' '.join(reversed(tag[2].split()))}{tag[3]}>"


# Each with the oddity that a loader may stop at.
SAVED = {
    "bom": (CLEAN.encode("utf-8-sig"), "byte-order mark"),
    "utf-16": (CLEAN.replace("\n", "\r\n").encode("utf-16"), "UTF-16"),
    "utf-16-be": (CLEAN.encode("utf-16-be"), "UTF-16"),
    "crlf": (CLEAN.replace("\n", "\r\n"), None),
    "cr": (CLEAN.replace("\n", "\r"), None),
    "one line": (CLEAN.replace("\n", ""), None),
    "comments": (
        "<!-- <algo name=old> -->\n" + CLEAN.replace("<tb", "<!-- <tb/> --ranks 2 --><tb"),
        None,
    ),
    "latin-1": (CLEAN.replace("<tb", "<!-- Größe --><tb").encode("latin-1"), None),
    "declaration": ('<?xml version="1.0" encoding="UTF-16"?>\n' + CLEAN, "declaration"),
    "single quotes": (CLEAN.replace('"', "'"), "single quotes"),
    "tabs": (CLEAN.replace("  ", "\t"), "tabs"),
    "order": (re.sub(r"<(\w+) (.*?)(/?)>", reversed_attributes, CLEAN), None),
    "values": (
        re.sub('(type|buf|proto|coll)="\\w+"', lambda m: m[1] + m[0][len(m[1]) :].upper(), CLEAN),
        "case",
    ),
    "names": (CLEAN.replace("ngpus", "nGPUs").replace("<tb", "<TB").replace("/tb", "/TB"), "case"),
    "spaces": (re.sub(r'="(-?\d+)"', r' = " \1 "', CLEAN), None),
    "unknown": (
        CLEAN.replace(" id=", ' redop="sum" id=').replace("<tb", "<copy><x/></copy><tb"),
        None,
    ),
    "end tags": (CLEAN.replace("/>", "></step>"), None),
    "log before": (LOG + CLEAN, "text before"),
    "log after": (CLEAN + "True\n<done> &\n", None),
    "unused entity": (BOMB + CLEAN, "text before"),
}


@pytest.mark.parametrize(("content", "oddity"), SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved, content, oddity):
    clean, report = plait.check(saved(CLEAN)), plait.check(saved(content))
    assert str(report) == str(clean) and str(report.schedule) == str(clean.schedule)
    assert report.schedule.terms == clean.schedule.terms and clean.warnings == []
    assert [oddity in warning for warning in report.warnings] == [True] * bool(oddity)


UNREADABLE = {
    "empty": ("\n", "schedule.xml is empty"),
    "other xml": ("<system><cpu/></system>", "first element is <system>"),
    "binary": (bytes(range(256)), "has no <algo> element"),
    "cut short": (CLEAN[:200], ":3: the file ends before </algo>"),
    "mismatched": (
        CLEAN.replace("</tb>", "</gpu>", 1),
        ":6: bad XML near '</gpu>': mismatched tag",
    ),
    "after a log": (LOG + CLEAN.replace('"rrcs"', "rrcs"), ":12: bad XML"),
    "entity": (
        BOMB + CLEAN.replace("mine", "&b;"),
        ":2: an entity is used, and entities are never",
    ),
    "curly": (CLEAN.replace('"mine"', "\u201cmine\u201d"), "Quotes must be straight"),
    "ampersand": (CLEAN.replace("mine", "a&b"), "Write & as &amp;"),
    "misspelt": (CLEAN.replace("<step", "<stpe", 1), ":4: <stpe> has the attributes of a <step>"),
    "two": (CLEAN * 2, ":14: a second <algo>"),
    "no ngpus": (CLEAN.replace('ngpus="2"', ""), ":1: this <algo> lacks the attribute ngpus"),
    "no cnt": (CLEAN.replace(' cnt="1"', "", 1), ":4: this <step> lacks the attribute cnt"),
    "number": (CLEAN.replace('cnt="1"', 'cnt="1.5"'), ":4: cnt must be a whole number, not '1.5'"),
    "type": (CLEAN.replace('"rrcs"', '"ra"'), ":10: type must be one of s, r, rcs"),
    "buffer": (CLEAN.replace('srcbuf="i"', 'srcbuf="x"'), ":4: srcbuf must be one of i, o, s"),
    "coll": (CLEAN.replace("allreduce", "scan"), ":1: coll must be one of allreduce"),
    "nesting": (
        CLEAN.replace("</tb>", "</tb><step/>", 1),
        ":6: a <step> belongs directly inside a <tb>",
    ),
    "ranks": (
        CLEAN.replace('ngpus="2"', 'ngpus="4097"'),
        ":1: ngpus is 4,097, and the limit is 4,096",
    ),
    "chunks": (
        CLEAN.replace('loop="1"', f'loop="{10**12}"'),
        ":1: nchunksperloop is 1,000,000,000,000, and",
    ),
    "steps": (CLEAN.replace('cnt="1"', f'cnt="{10**12}"'), ":4: the steps so far move more than"),
    "custom": (
        there_and_back(coll="custom", sizes=(10**12, 0)),
        "the limit is 65,536 chunks",
    ),
}


@pytest.mark.parametrize(("content", "message"), UNREADABLE.values(), ids=UNREADABLE)
def test_a_file_that_cannot_be_read_names_the_cause_and_the_line(loaded, content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        loaded(content)


def test_a_file_without_end_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(parsing, "MAX_BYTES", 1 << 20)
    with pytest.raises(ValueError, match="longer than the limit of 1 MiB"):
        plait.load("/dev/zero")


def test_a_name_stays_text(loaded):
    name = "a \"b\" <c> & 'ü'\x1b"
    schedule = plait.compile(plait.algorithm(plait.Broadcast, chunks=1, name=name)(_to_itself), 1)
    text = plait.to_xml(schedule)
    assert text.isascii() and loaded(text).name == name[:-1] + "?"


def _to_itself(p):
    p.chunk(0, plait.INPUT, 0).copy(0, plait.OUTPUT, 0)
