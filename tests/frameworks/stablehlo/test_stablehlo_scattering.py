"""An all-reduce of which each device keeps its own slice, and programs that nearly are that."""

import math
import re

import pytest

import plait
from tests.frameworks.stablehlo.stablehlo_interpreter import MAX_JOINED, interpret
from tests.frameworks.stablehlo.stablehlo_text import (
    collective,
    collectives_in,
    constant,
    module,
    outcomes,
)
from tests.frameworks.stablehlo.stablehlo_xla import execute

WHOLE, INDEX = "tensor<6x2xi32>", "tensor<i32>"
OWN = f"%start = stablehlo.multiply %id, %length : {INDEX}"
GLOBAL = {"channel": 1, "global_ids": True}


def sliced(
    start=OWN,
    between=None,
    after=None,
    *,
    grid=(1, 3),
    rows=((0, 1, 2),),
    ids=GLOBAL,
    counts="partition",
    part=(2, 2),
    axis=0,
    takes=WHOLE,
    whole=WHOLE,
    operator="add",
    beside="",
):
    """`start` makes %start from %id, `between` %whole from %sum, and `after` %y from %part."""
    kind = f"tensor<{part[0]}x{part[1]}xi32>"
    starts = ["%start, %zero", "%zero, %start"][axis]
    body = f"""
        %raw = stablehlo.{counts}_id : tensor<ui32>
        %id = stablehlo.convert %raw : (tensor<ui32>) -> {INDEX}
        %zero = {constant(0)}
        %one = {constant(1)}
        %two = {constant(2)}
        %length = {constant(part[axis])}
        {start}
        %sum = {collective("all_reduce", rows, takes=takes, gives=WHOLE, operator=operator, **ids)}
        {between or ""}
        %{"part" if after else "y"} = stablehlo.dynamic_slice %{"whole" if between else "sum"},
            {starts}, sizes = {list(part)} : ({whole}, {INDEX}, {INDEX}) -> {kind}
        {after or ""}"""
    return module(body, grid, takes, kind, beside), grid


def looked_up(*starts, element="i32"):
    return f"""
        %all = {constant(starts, element)}
        %mine = stablehlo.dynamic_slice %all, %id, sizes = [1]
            : (tensor<3x{element}>, {INDEX}) -> tensor<1x{element}>
        %scalar = stablehlo.reshape %mine : (tensor<1x{element}>) -> tensor<{element}>
        %start = stablehlo.convert %scalar : (tensor<{element}>) -> {INDEX}"""


def second_slice(start):
    return f"""
        %other = stablehlo.dynamic_slice %sum, {start}, %zero, sizes = [2, 2]
            : ({WHOLE}, {INDEX}, {INDEX}) -> tensor<2x2xi32>
        %y = stablehlo.multiply %part, %other : tensor<2x2xi32>"""


PAIR = {"grid": (1, 2), "rows": [[0, 1]]}
REWRITTEN = {
    "rows": sliced(),
    "columns": sliced(part=(6, 1), axis=1, **PAIR),
    "replicas": sliced(grid=(3, 1), ids={}, counts="replica"),
    "whole replicas": sliced(rows=[[0]], ids={"channel": 1}),
    "maximum": sliced(operator="maximum"),
    "widening": sliced(takes="tensor<6x2xi8>"),
    "groups out of order": sliced(rows=[[2, 0, 1]]),
    "slices out of order": sliced(looked_up(4, 0, 2)),
    "starts by exclusive or": sliced(
        f"""%other = stablehlo.xor %id, %one : {INDEX}
            %start = stablehlo.multiply %other, %length : {INDEX}""",
        part=(3, 2),
        **PAIR,
    ),
    "clamped starts": sliced(looked_up(-5, 2, 99)),
    "starts of a narrow type": sliced(looked_up(0, 2, 4, element="ui8")),
    "a called function": sliced(
        f"%start = func.call @twice(%id) : ({INDEX}) -> {INDEX}",
        beside=f"func.func private @twice(%n: {INDEX}) -> {INDEX} "
        f"{{ %m = stablehlo.add %n, %n : {INDEX} return %m : {INDEX} }}",
    ),
    "elementwise steps": sliced(
        between=f"""
            %less = stablehlo.subtract %sum, %x : {WHOLE}
            %square = stablehlo.multiply %less, %sum : {WHOLE}
            %whole = stablehlo.clamp %id, %square, %sum : ({INDEX}, {WHOLE}, {WHOLE}) -> {WHOLE}"""
    ),
    "a reshape": sliced(
        between=f"""
            %less = stablehlo.subtract %sum, %x : {WHOLE}
            %whole = stablehlo.reshape %less : ({WHOLE}) -> tensor<4x3xi32>""",
        whole="tensor<4x3xi32>",
        part=(4, 1),
        axis=1,
    ),
    "the same slice twice": sliced(after=second_slice("%start")),
    "a slice in a branch": sliced(
        after=f"""%y = "stablehlo.case"(%id) ({{ {second_slice("%start").replace("%y", "%z")}
            stablehlo.return %z : tensor<2x2xi32>
        }}, {{ stablehlo.return %part : tensor<2x2xi32> }}) : ({INDEX}) -> tensor<2x2xi32>"""
    ),
}
KEPT = {
    "the same slice everywhere": sliced(f"%start = {constant(2)}"),
    "overlapping slices": sliced(f"%start = stablehlo.add %id, %zero : {INDEX}"),
    "two devices with one slice": sliced(looked_up(0, 2, 2)),
    "a start one off": sliced(looked_up(0, 3, 4)),
    "slices that leave a rest": sliced(**PAIR),
    "slices of two axes": sliced(part=(2, 1)),
    "no slice at all": sliced(part=(6, 2)),
    "the other kind of id": sliced(counts="replica"),
    "groups of two sizes": sliced(rows=[[0, 1], [2]], part=(3, 2)),
    "an order that the groups cannot state": sliced(
        looked_up(4, 0, 2), rows=[[0]], ids={"channel": 1}
    ),
    "an order that matters": sliced(operator="subtract"),
    "another slice": sliced(after=second_slice("%zero")),
    "a step that moves elements": sliced(
        between=f"%whole = stablehlo.reverse %sum, dims = [0] : {WHOLE}"
    ),
    "a reader of the whole": sliced(
        after=f"""%top = stablehlo.slice %sum [0:2, 0:2] : ({WHOLE}) -> tensor<2x2xi32>
            %y = stablehlo.add %part, %top : tensor<2x2xi32>"""
    ),
    "a start from the data": sliced(
        f"""%first = stablehlo.slice %x [0:1, 0:1] : ({WHOLE}) -> tensor<1x1xi32>
            %start = stablehlo.reshape %first : (tensor<1x1xi32>) -> {INDEX}"""
    ),
    "a start that wraps around": sliced(
        f"""%big = {constant(2**30)}
            %wrapped = stablehlo.multiply %id, %big : {INDEX}
            %half = {constant(2**29)}
            %start = stablehlo.divide %wrapped, %half : {INDEX}"""
    ),
    "a start beyond 63 bits": sliced(looked_up(0, 2, 0, element="ui64").replace("0]", f"{2**63}]")),
    "starts of four bits": sliced(looked_up(0, 2, 4, element="ui4")),
    "a huge count": sliced(grid=(3, 2**30), ids={}, counts="replica"),
    "a division by zero": sliced(f"%start = stablehlo.divide %two, %id : {INDEX}"),
    "an unknown count": sliced(grid=None),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_it_becomes_a_reduce_scatter(name):
    result = plait.optimize(REWRITTEN[name][0])
    assert outcomes(result) == ["rewritten"]
    assert collectives_in(result.graph) == {"reduce_scatter": 1}


def check_same(run, programs):
    after = [(plait.optimize(text).graph, grid) for text, grid in programs.values()]
    values = run(*programs.values(), *after)
    halves = values[: len(after)], values[len(after) :]
    old, new = (dict(zip(programs, half, strict=True)) for half in halves)
    assert new == old
    assert new["columns"] == [[[n] for n in range(first, 37, 4)] for first in (14, 16)]


def test_xla_gets_the_same_from_each_rewritten_program():
    check_same(execute, REWRITTEN)


@pytest.mark.skipif(MAX_JOINED < 2, reason="the interpreter needs a core for each device")
def test_the_interpreter_gets_the_same_from_those_that_it_has_the_cores_for():
    fitting = {name: each for name, each in REWRITTEN.items() if math.prod(each[1]) <= MAX_JOINED}
    check_same(interpret, fitting)


@pytest.mark.parametrize("name", KEPT)
def test_a_near_miss_stays_an_all_reduce(name):
    result = plait.optimize(KEPT[name][0])
    assert outcomes(result) == ["kept"]
    assert collectives_in(result.graph) == {"all_reduce": 1}


@pytest.mark.parametrize(
    ("starts", "split", "outcome"), [([4, 0, 2], "", "rewritten"), ([4, 0, 2] * 3, '"a"', "kept")]
)
def test_a_table_from_outside_a_manual_computation_counts_if_it_is_whole(starts, split, outcome):
    start = looked_up(0, 0, 0).replace(f"%all = {constant([0, 0, 0])}", "")
    inner = re.search(r"(?s)%raw.*(?=return %y)", sliced(start)[0])[0]
    inner = re.sub(r"%([xy])\b", r"%local_\1", inner)
    table, whole = f"tensor<{len(starts)}xi32>", "tensor<18x2xi32>"
    body = f"""
        %table = {constant(starts)}
        %y = sdy.manual_computation(%table, %x)
            in_shardings=[<@m, [{{{split}}}]>, <@m, [{{"a"}}, {{}}]>]
            out_shardings=[<@m, [{{"a"}}, {{}}]>] manual_axes={{"a"}}
            (%all: tensor<3xi32>, %local_x: {WHOLE}) {{
            {inner}
            sdy.return %local_y : tensor<2x2xi32>
        }} : ({table}, {whole}) -> {WHOLE}"""
    text = module(body, (1, 3), whole, WHOLE, 'sdy.mesh @m = <["a"=3]>')
    assert outcomes(plait.optimize(text)) == [outcome]
