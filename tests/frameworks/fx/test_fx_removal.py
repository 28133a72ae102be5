"""`plait.optimize` on the graphs of each of PyTorch's tracers, in a job of one rank."""

import pytest
import torch
import torch.distributed as dist
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

import plait
from tests.frameworks.fx import fx_cases as cases
from tests.frameworks.fx.fx_checks import Checks
from tests.frameworks.fx.fx_tracing import (
    TRACERS,
    Wrapper,
    assert_alike,
    communication,
    copies,
    numbers,
    observe,
    ops,
    optimized,
    overwriting,
    overwriting_copies,
    profiled,
    runnable,
    total,
    wait,
    with_dynamo,
    with_export,
    with_functional_export,
    with_make_fx,
    without_collectives,
)
from tests.frameworks.pytorch.ranks import join

check = Checks()


@check
def every_functional_collective_goes():
    for tracer in TRACERS:
        result = without_collectives(tracer, cases.functional_forms, cases.plain)
        assert len(result.findings) == 15, result.report


@check
def in_place_collectives_go():
    for tracer in (with_make_fx, with_export, with_dynamo):  # PyTorch cannot functionalise them.
        without_collectives(tracer, cases.in_place_forms, cases.plain)


@check
def collectives_with_out_go():
    for tracer in TRACERS:
        without_collectives(tracer, cases.out_forms, cases.plain)


@check
def classic_collectives_go_where_the_tracer_makes_them_functional():
    for tracer in (with_export, with_functional_export, with_dynamo):
        without_collectives(tracer, cases.classic_forms, cases.plain)


@check
def gradients_stay_the_same():
    for tracer in TRACERS:
        result = without_collectives(tracer, cases.differentiable_forms, cases.leaves)
        with profiled() as ran:
            assert "gradients" in observe(runnable(result.graph), cases.leaves())
        assert not ran


@check
def the_collectives_of_a_traced_backward_go():
    def step(x, y):
        return torch.autograd.grad(sum(map(torch.sum, cases.differentiable_forms(x, y))), (x, y))

    forward = plait.optimize(with_make_fx(cases.differentiable_forms, cases.leaves()))
    both = without_collectives(with_make_fx, step, cases.leaves)
    assert len(both.findings) > len(forward.findings)


@check
def aliasing_and_strides_stay_the_same():
    for function in cases.ALIASING:
        for tracer in TRACERS:
            without_collectives(tracer, function, cases.plain)
        without_collectives(with_make_fx, function, cases.transposed)


@check
def inputs_may_be_laid_out_unlike_the_traced_ones():
    def overlapping():
        return [x := numbers(4, 4), x[:]]

    for function in cases.ALIASING:
        graph = with_make_fx(function, cases.plain())
        pair = plait.optimize(graph).graph, graph
        for inputs in (cases.transposed, overlapping):
            assert_alike(*(observe(each, inputs()) for each in pair), function.__name__)


@check
def nothing_is_copied_where_nobody_could_tell():
    for tracer in TRACERS:
        result = without_collectives(tracer, cases.chain, cases.plain)
        assert copies(result) == 0 and "clone" not in str(result.graph.graph), result.report


@check
def the_caller_may_overwrite_before_backward_what_it_could_before():
    for tracer in TRACERS:
        for function in cases.HOLDING:
            # Nothing stops a graph that was traced without gradients from being trained.
            graph = runnable(plait.optimize(tracer(function, cases.floats())).graph)
            pair = overwriting(graph), overwriting_copies(function)
            found, expected = (observe(each, cases.leaves()) for each in pair)
            assert_alike(found, expected, function.__name__)


@check
def a_collective_without_gradients_still_cuts_them():
    def function(x, y):
        with torch.no_grad():
            cut = total(x)
        return [cut * y + x]

    for tracer in (with_export, with_dynamo):
        without_collectives(tracer, function, cases.leaves)


@check
def both_branches_of_a_cond_lose_their_collectives():
    def negative():
        return [-each for each in cases.plain()]

    for tracer in TRACERS:
        for inputs in (cases.plain, negative):
            result = without_collectives(tracer, cases.branches, inputs)
            assert len({finding.where for finding in result.findings}) == 2


@check
def dynamic_sizes_stay_dynamic():
    def function(x):
        rows = [x.shape[0]]
        x = wait(ops.all_to_all_single(total(x * 2), rows, rows, "0"))
        return wait(ops.all_gather_into_tensor(x, 1, "0")) + 1

    shapes = [({0: torch.export.Dim("rows")},)]
    program = torch.export.export(Wrapper(function), (numbers(4, 3),), dynamic_shapes=shapes)
    for graph in (program, make_fx(function, tracing_mode="symbolic")(numbers(4, 3))):
        result = plait.optimize(graph)
        assert not communication(result.graph) and copies(result) == 0, result.report
        assert torch.equal(runnable(result.graph)(numbers(7, 3)), numbers(7, 3) * 2 + 1)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(numbers(4, 4, dtype=torch.float64))
        self.register_buffer("seen", torch.zeros(4, 4, dtype=torch.float64))

    def forward(self, input):
        self.seen += input
        dist.all_reduce(self.seen)
        return total(input @ total(self.weight))


@check
def a_model_keeps_its_weights_buffers_and_modules():
    x = cases.floats()[0]
    for functional in (False, True):
        model = torch.nn.Sequential(Layer(), Layer())
        program = torch.export.export(model, (x,), preserve_module_call_signature=("0",))
        program = program.run_decompositions({}) if functional else program
        result = plait.optimize(program).graph
        assert not communication(result)
        assert result.state_dict["0.weight"] is program.state_dict["0.weight"]
        torch.export.save(result, "layers.pt2")
        for make in (torch.export.ExportedProgram.module, torch.export.unflatten):
            module = make(torch.export.load("layers.pt2"))
            expected = torch.nn.Sequential(Layer(), Layer())
            for _ in range(2):
                assert torch.equal(module(x), expected(x))
            assert torch.equal(module.state_dict()["1.seen"], expected[1].seen)


@check
def only_a_frozen_weight_stands_for_its_own_copy():
    class Gathers(Layer):
        def forward(self, input):
            return input @ total(self.weight)

    model, x = Gathers(), cases.leaves()[0]
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    y = plait.optimize(torch.export.export(model, (x,))).graph.module()(x)
    model.weight.data.mul_(7)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected)
    assert copies(plait.optimize(torch.export.export(model.requires_grad_(False), (x,)))) == 0


@check
def the_module_of_a_program_can_be_optimised_and_again():
    x, expected = cases.floats()[0], Layer()
    once = plait.optimize(torch.export.export(Layer(), (x,)).module())
    twice = plait.optimize(once.graph)
    assert len(once.findings) == 3 and twice.report == "no collectives"
    assert torch.equal(twice.graph(x), expected(x))
    assert torch.equal(twice.graph.seen, expected.seen)


def lone_call(operation, value, *arguments):
    """A graph that no tracer would finish, as PyTorch refuses most of these calls."""
    graph = Graph()
    x = graph.placeholder("x")
    x.meta["val"] = value
    call = graph.call_function(operation.default, (x, *arguments))
    graph.output(graph.call_function(wait.default, (call,)))
    return GraphModule({}, graph)


@check
def what_is_in_doubt_is_kept_with_its_reason():
    x = numbers(4, 4)
    for reason, *call in [
        ("no process group 'other' exists", ops.all_reduce, x, "sum", "other"),
        ("not given by name", ops.all_reduce, x, "sum", None),
        ("traced for a group of 2", ops.all_gather_into_tensor, x, 2, "0"),
        ("traced for a group of 4", ops.reduce_scatter_tensor, x, "sum", 4, "0"),
        ("root, 1, is not in group", ops.broadcast, x, 1, "0"),
        ("'premul_sum' is not known", ops.all_reduce, x, "premul_sum", "0"),
        ("'avg' for torch.int64", ops.all_reduce, x, "avg", "0"),
        ("'band' for torch.float32", ops.all_reduce, x.float(), "band", "0"),
        ("'max' for torch.complex64", ops.all_reduce, x.cfloat(), "max", "0"),
        ("record its operand's type", ops.all_reduce, None, "max", "0"),
        ("record its operand's shape", ops.all_gather_into_tensor, None, 1, "0"),
        ("not a dense tensor", ops.all_reduce, x.to_sparse(), "sum", "0"),
        ("no axis", ops.all_gather_into_tensor, x[0, 0], 1, "0"),
        ("splits", ops.all_to_all_single, x, [3], [4], "0"),
        ("splits", ops.all_to_all_single, x, [4], [2, 2], "0"),
        ("as a list", ops.all_reduce_coalesced, [x], "sum", "0"),
        ("not known to yield its operand", ops.isend, x, 0, 0, "0"),
    ]:
        graph = lone_call(*call)
        result = plait.optimize(graph)
        (finding,) = result.findings
        assert finding.outcome == "kept" and reason in finding.reason, (reason, result.report)
        assert result.graph.code == graph.code


@check
def a_collective_on_one_in_flight_is_kept():
    def function(x, y):
        return [total(ops.all_reduce(x.double(), "avg", "other"))]

    graph = make_fx(function, tracing_mode="fake")(*cases.plain())
    first, second = plait.optimize(graph).findings
    assert first.outcome == second.outcome == "kept" and "not yet waited" in second.reason


@check
def classic_collectives_under_make_fx_are_kept():
    join("gloo.store", backend="gloo")  # Plait's backend refuses to be traced so.
    result = optimized(with_make_fx, lambda x, y: [dist.all_reduce(x), x + y][1:], cases.plain)
    (finding,) = result.findings
    assert finding.outcome == "kept" and "opaque" in finding.reason
    assert "use torch.distributed._functional_collectives" in finding.reason


@check
def a_device_count_is_refused():
    with pytest.raises(TypeError, match="devices= is for StableHLO"):
        plait.optimize(with_make_fx(cases.chain, cases.plain()), devices=1)


test_on_one_rank = check.as_test()
