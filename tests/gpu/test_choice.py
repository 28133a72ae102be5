"""Joining lanes, choosing a kernel, and `plait explain --gpu`. None needs Triton or PyTorch."""

import ast
import json
import subprocess
import sys
from dataclasses import replace

import pytest

import plait
from plait import algorithms
from plait.compiler.joining import join_lanes
from plait.compiler.recall import recall_loans
from plait.gpu import layout
from plait.language.collectives import COLLECTIVES
from plait.topology import ring, switch
from tests.cli.shell import PLAIT


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_joined_lanes_are_proved_again_and_wait_for_none(collective):
    for name in algorithms.names(collective):
        compiled = plait.compile(algorithms.get(collective, name), 5)
        schedule = recall_loans(compiled, lambda lender, borrower: False)
        for most in 1, 2, 8:
            joined = join_lanes(schedule, most)
            before, after = plait.verify(schedule), plait.verify(joined)
            assert str(before) == str(after), name
            assert max(map(len, joined.lanes)) <= most
            assert not any(step.after for _, step in joined.steps())


def test_independent_lanes_stay_apart():
    schedule = plait.compile(algorithms.get("all_reduce", "two_shot"), 4)
    joined = join_lanes(recall_loans(schedule, lambda lender, borrower: False), 8)
    assert [len(lanes) for lanes in joined.lanes] == [4] * 4


def chosen(ranks, nbytes, **options):
    return plait.gpu.explain("all_reduce", ranks, nbytes, **options).options[0]


def test_the_choice_follows_length_and_links():
    assert chosen(8, 1024)[:3] == ("one_shot", "ll", 1)
    assert chosen(8, 64 << 20)[:3] == ("two_shot", "simple", layout.MOST_BLOCKS)
    assert chosen(ring(8), 64 << 20).algorithm.startswith("ring")
    assert chosen(ring(8), 64 << 20, dtype="bfloat16").algorithm.startswith("two_shot")
    allowed = {"precision": "fp8", "may_be_exact": True}
    assert chosen(switch(4, bandwidth=12e9), 64 << 20, **allowed).precision == "fp8"
    assert chosen(switch(4, bandwidth=12e9), 4096, **allowed).precision == "exact"


@pytest.mark.parametrize("call", [{"dtype": "int32"}, {"dtype": "float64"}, {"op": "max"}])
def test_a_precision_is_refused_as_by_a_communicator(call):
    with pytest.raises(ValueError, match="a precision is for"):
        chosen(2, 4096, precision="fp8", **call)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_all_blocks_are_resident_together(collective):
    for option in plait.gpu.explain(collective, 16, 1 << 30).options:
        lanes = int(option.algorithm.partition(", ")[2].removesuffix(" lanes") or 1)
        assert lanes * option.channels <= layout.MOST_BLOCKS


def test_a_schedules_name_stays_text():
    schedule = plait.compile(algorithms.get("all_reduce", "ring"), 2)
    named = replace(schedule, name="x\nimport os\rraise SystemExit\f# coding: utf-7")
    plain, hostile = (
        plait.gpu.explain("all_reduce", 2, 64, algorithm=each).kernel()
        for each in (schedule, named)
    )
    assert ast.dump(ast.parse(plain)) == ast.dump(ast.parse(hostile))


def explain(*arguments, command=PLAIT):
    line = [*command, "explain", "all_reduce", "--bytes", "1M", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=60)


def test_the_command_prints_the_kernel():
    blocked = (
        "import sys; sys.modules.update(torch=None, triton=None); import plait.cli as c; c.main()"
    )
    arguments = "--ranks", "8", "--gpu", "--rank", "3", "--topology", "dgx1", "--precision", "fp8"
    printed = explain(*arguments, command=[sys.executable, "-c", blocked])
    assert printed.returncode == 0, printed.stderr
    kernel = printed.stdout.partition("== kernel ==\n")[2]
    assert "rank 3 of 8" in kernel and "narrow.quantise" in kernel
    assert json.loads(explain(*arguments, "--json").stdout)["kernel"] == kernel


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--ranks 17 --gpu", "up to 16 ranks"),
        ("--ranks 2 --gpu --rank 2", "rank 2 is not among"),
        ("--ranks 2 --gpu --hosts 2", "do not go with --gpu"),
        ("--ranks 2 --topology ring:2", "are for --gpu"),
        ("--ranks 2 --gpu --topology ring:4", "--ranks is 2"),
        ("--ranks 2 --gpu --dtype float8_e4m3fn", "no kernel has the sum of float8_e4m3fn"),
    ],
)
def test_the_command_refuses(arguments, words):
    refused = explain(*arguments.split())
    assert refused.returncode == 2 and words in refused.stderr and not refused.stdout
