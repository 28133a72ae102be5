"""`torch.compile(backend="plait")` against eager PyTorch, in a job of one rank."""

import os

import pytest
import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

from tests.frameworks.fx import fx_cases as cases
from tests.frameworks.fx.fx_checks import Checks
from tests.frameworks.fx.fx_tracing import (
    compiled_without_collectives,
    logged,
    numbers,
    profiled,
    total,
)

pytestmark = pytest.mark.long  # test_fx_groups.py uses the backend too, and compiles far less.

check = Checks()


@check
def every_functional_collective_goes():
    report = compiled_without_collectives(cases.functional_forms, cases.plain)
    assert len(report) == 15, report


@check
def classic_collectives_go():
    compiled_without_collectives(cases.classic_forms, cases.plain)


@check
def collectives_with_out_go():
    compiled_without_collectives(cases.out_forms, cases.plain)


@check
def the_collectives_that_autograd_adds_go():
    report = compiled_without_collectives(cases.differentiable_forms, cases.leaves)
    assert len(report) > 8, report


@check
def aliasing_and_strides_stay_the_same():
    for function in cases.ALIASING:
        compiled_without_collectives(function, cases.plain)


@check
def aliasing_and_strides_stay_the_same_transposed():
    """Each compilation takes a second. The pass alone has all of these in test_fx_removal.py."""
    for function in cases.ALIASING[:: 3 if os.environ["SOAK"] == "1" else 1]:
        compiled_without_collectives(function, cases.transposed)


@check
def the_caller_may_overwrite_before_backward_what_it_could_before():
    for function in cases.HOLDING:
        compiled_without_collectives(function, cases.leaves, overwrites=True)


@check
def both_branches_of_a_cond_lose_their_collectives():
    assert len(compiled_without_collectives(cases.branches, cases.plain)) == 2


@check
def nothing_is_copied_where_nobody_could_tell():
    report = compiled_without_collectives(cases.chain, cases.leaves)
    # The one copy is of the output, and fuses with the addition before it.
    assert len(report) == 12 and sum("copy" in line for line in report) == 1, report


@check
def an_output_stays_apart_from_an_input_that_inductor_finds_it_equal_to():
    def function(x, y):
        return [total(torch.zeros_like(x) + x), total(y * torch.ones_like(y))]

    for inputs in (cases.floats, cases.leaves):
        compiled_without_collectives(function, inputs)


@check
def a_mode_without_the_pass_says_so():
    with pytest.warns(UserWarning, match="use_joint_graph_passes is off"):
        result = torch.compile(lambda x: total(x @ x), backend="plait", mode="lite")(numbers(4, 4))
    assert torch.equal(result, numbers(4, 4) @ numbers(4, 4))


@check
def dynamic_sizes_stay_dynamic():
    compiled = torch.compile(lambda x: total(total(x).t()), backend="plait", dynamic=True)
    compiled(numbers(4, 3))
    with torch.compiler.set_stance("fail_on_recompile"), profiled() as ran:
        result = compiled(numbers(7, 5))
    assert torch.equal(result, numbers(7, 5).t()) and result.is_contiguous() and not ran


class Spy(CustomGraphPass):
    def __init__(self):
        self.graphs = []

    def __call__(self, graph):
        self.graphs.append(str(graph))

    def uuid(self):
        return None


@check
def the_callers_own_pass_runs_first_and_inductor_is_left_as_it_was():
    def function(x):
        return total(x @ x) @ x

    spy, x = Spy(), cases.floats()[0]
    with logged() as report:
        torch.compile(function, backend="plait", options={"joint_custom_pre_pass": spy})(x)
    assert len(report) == 1 and "all_reduce" in spy.graphs[0]
    assert config.joint_custom_pre_pass is None
    theirs = torch.compile(function)
    theirs(x)
    with profiled() as ran:
        theirs(x)
    assert ran == ["all_reduce"]


test_on_one_rank = check.as_test()
