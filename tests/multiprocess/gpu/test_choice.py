"""Joining lanes, choosing a kernel, and `plait explain --gpu`. Only `--target` needs Triton."""

import json
import re
import sys
from dataclasses import replace
from functools import partial

import pytest

import plait
from plait import INPUT, OUTPUT, SCRATCH, algorithms
from plait.compiler.passes.batching import batch_steps
from plait.compiler.passes.joining import join_lanes
from plait.compiler.passes.pipeline import lower
from plait.compiler.passes.recall import recall_loans
from plait.compiler.plan import Protocol
from plait.gpu import layout
from plait.gpu.limits import LIMITS
from plait.language.collectives import COLLECTIVES
from plait.planner.choice import ranked_candidates
from plait.planner.spec import Constraints
from plait.planner.targets.gpu import Gpu, GpuCandidate
from plait.topology import ring, switch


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
    assert chosen(8, 64 << 20)[:3] == ("two_shot", "simple", layout.MAX_BLOCKS)
    assert chosen(ring(8), 64 << 20).algorithm.startswith("ring")
    assert chosen(ring(8), 64 << 20, dtype="bfloat16").algorithm.startswith("two_shot")
    allowed = {"precision": "fp8", "may_be_exact": True}
    assert chosen(switch(4, bandwidth=12e9), 64 << 20, **allowed).precision == "fp8"
    assert chosen(switch(4, bandwidth=12e9), 4096, **allowed).precision == "exact"
    assert chosen(8, 64 << 20, **allowed).precision == "exact"  # An NVSwitch outruns quantizing.


@pytest.mark.parametrize("call", [{"dtype": "int32"}, {"dtype": "float64"}, {"op": "max"}])
def test_a_precision_is_refused_as_by_a_communicator(call):
    with pytest.raises(ValueError, match="a precision is for"):
        chosen(2, 4096, precision="fp8", **call)


@pytest.mark.parametrize("blocks", [1, 7, layout.MAX_BLOCKS])
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_all_blocks_are_resident_together(collective, blocks):
    wanted = Constraints(channels=64)
    topology = replace(switch(5), hosts=(0,) * 5)
    ranked = ranked_candidates(collective, topology, 0, wanted, 1, Gpu(LIMITS, blocks))
    used = [each.candidate.lanes * each.candidate.channels(1 << 30) for each in ranked]
    assert max(used) == blocks


def one_send_at_a_time(rotates):
    """The first half of two-shot, with a batch for each send."""
    program = algorithms.get("reduce_scatter", "direct").trace(8)
    program.is_ordered = not rotates
    schedule = join_lanes(recall_loans(lower(program)), 1)
    schedule, sizes = batch_steps(schedule, 1)
    topology = replace(switch(8, bandwidth=10e9), hosts=(0,) * 8)
    target = Gpu(LIMITS, layout.MAX_BLOCKS)
    candidate = GpuCandidate(schedule, sizes, Protocol.simple, topology, None, False, None, target)
    return candidate.time(4 << 20)


def test_the_model_sees_what_rotation_saves():
    assert one_send_at_a_time(rotates=False) > 1.6 * one_send_at_a_time(rotates=True)


def test_a_step_with_too_many_operands_has_no_kernel():
    @plait.algorithm(plait.AllReduce, chunks=1)
    def many_copies(p):
        total = p.reduce([p.chunk(rank, INPUT, 0) for rank in p.ranks], into=p.chunk(0, OUTPUT, 0))
        for channel in range(layout.COLUMNS):
            total.copy(1, SCRATCH, channel, channel=channel)
        total.copy(1, OUTPUT, 0, channel=layout.COLUMNS)

    with pytest.raises(ValueError, match="steps of up to 32 operands"):
        chosen(2, 64, algorithm=many_copies)


@pytest.fixture
def explain(shell):
    shell.deadline = 200
    return partial(shell.run, "explain", "all_reduce", "--bytes", "1M", text=True)


def test_the_command_prints_the_kernel(explain):
    blocked = (
        "import sys; sys.modules.update(torch=None, triton=None); import plait.cli as c; c.main()"
    )
    arguments = "--ranks", "8", "--gpu", "--rank", "3", "--topology", "dgx1", "--precision", "fp8"
    printed = explain(*arguments, program=[sys.executable, "-c", blocked])
    assert printed.returncode == 0, printed.stderr
    kernel = printed.stdout.partition("== kernel ==\n")[2]
    assert "rank 3 of 8" in kernel and "sum of float32, fp8" in kernel and "quantized" in kernel
    assert json.loads(explain(*arguments, "--json").stdout)["kernel"] == kernel
    refused = explain(*arguments, "--target", "sm_90", program=[sys.executable, "-c", blocked])
    assert refused.returncode == 2 and "Triton is missing" in refused.stderr


@pytest.mark.slow
def test_the_command_compiles_the_kernel(explain):
    printed = explain("--ranks", "8", "--gpu", "--target", "sm_90")
    figures, _, code = printed.stdout.partition("== compiled ==\n")[2].partition("\n")
    assert re.fullmatch(r"sm_90: \d\d registers, 0 bytes of stack, compiled in [\d.]+ s", figures)
    assert ".entry run_plan" in code
    found = json.loads(explain("--ranks", "8", "--gpu", "--target", "gfx942", "--json").stdout)
    assert found["compiled"]["registers"] > 16 and "s_endpgm" in found["compiled"]["code"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--ranks 17 --gpu", "up to 16 ranks"),
        ("--ranks 2 --gpu --rank 2", "rank 2 is not among"),
        ("--ranks 2 --gpu --hosts 2", "do not go with --gpu"),
        ("--ranks 2 --topology ring:2", "are for --gpu"),
        ("--ranks 2 --target sm_90", "are for --gpu"),
        ("--ranks 2 --gpu --target sm_1", "choose from sm_80, sm_90, gfx942"),
        ("--ranks 2 --gpu --topology ring:4", "--ranks is 2"),
        ("--ranks 2 --gpu --dtype float8_e4m3fn", "no kernel has the sum of float8_e4m3fn"),
    ],
)
def test_the_command_refuses(explain, arguments, words):
    refused = explain(*arguments.split())
    assert refused.returncode == 2 and words in refused.stderr and not refused.stdout
