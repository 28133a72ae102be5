"""PyTorch's tracers, and all that a caller can tell about one run of a function."""

import logging
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

import plait

ops = torch.ops._c10d_functional
wait = ops.wait_tensor


def total(x, group="0"):
    return wait(ops.all_reduce(x, "sum", group))


def numbers(*shape, dtype=torch.int64):
    return (torch.arange(torch.Size(shape).numel()) * 7 % 11 - 3).view(shape).to(dtype).clone()


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def with_make_fx(function, inputs):
    return make_fx(Wrapper(function))(*inputs)


def with_export(function, inputs):
    return torch.export.export(Wrapper(function), tuple(inputs))


def with_functional_export(function, inputs):
    return with_export(function, inputs).run_decompositions({})


def with_dynamo(function, inputs):
    """The graph that a backend is given, but taking every input, in the function's order."""
    captured = []
    torch.compiler.reset()

    def capture(module, examples):
        nodes = module.graph.find_nodes(op="placeholder")
        captured.extend([module, dict(zip(map(id, examples), nodes, strict=True))])
        return module

    torch.compile(function, backend=capture, fullgraph=True, dynamic=False)(*inputs)
    module, nodes = captured
    for index, each in reversed(list(enumerate(inputs))):
        node = nodes.get(id(each)) or module.graph.placeholder(f"unused_{index}")
        if node is not (first := next(iter(module.graph.nodes))):
            first.prepend(node)
    module.recompile()
    return module


TRACERS = (with_make_fx, with_export, with_functional_export, with_dynamo)


def runnable(graph):
    return graph.module() if isinstance(graph, ExportedProgram) else graph


def communication(graph):
    """The collectives and waits of a graph and those nested in it, found without the pass."""
    root = graph.graph_module if isinstance(graph, ExportedProgram) else graph
    graphs = [each.graph for each in root.modules() if isinstance(each, GraphModule)]
    nodes = [node for each in graphs for node in each.nodes]
    return [str(each) for n in nodes for each in (n.target, *n.args[:1]) if "c10d" in str(each)]


def observe(function, inputs):
    """Of inputs and outputs afterwards: values, layout, who is who, and who shares memory."""
    outputs = list(function(*inputs))
    tensors = [*inputs, *outputs]
    memory = [each.untyped_storage()._cdata for each in tensors]
    identities = [id(each) for each in tensors]
    seen = {
        "values": [(each.dtype, each.tolist()) for each in tensors],
        "strides": [(each.stride(), each.storage_offset()) for each in tensors],
        "memory": [memory.index(each) for each in memory],
        "identity": [identities.index(each) for each in identities],
        "requires_grad": [each.requires_grad for each in tensors],
    }
    if losses := [each for each in outputs if each.requires_grad]:
        leaves = [each for each in inputs if each.requires_grad]
        seeds = [numbers(*each.shape, dtype=each.dtype) for each in losses]
        gradients = torch.autograd.grad(losses, leaves, seeds, allow_unused=True)
        seen["gradients"] = [None if each is None else each.tolist() for each in gradients]
    return seen


def overwriting(function):
    """Between forward and backward, writes to all that the caller has."""

    def run(*inputs):
        outputs = function(*inputs)
        for each in (*inputs, *outputs):
            each.detach().sub_(9)
        return outputs

    return run


def overwriting_copies(function):
    """The yardstick for `overwriting`, as eager PyTorch forbids writes to the result of a wait."""
    return overwriting(lambda *inputs: [each.clone() for each in function(*inputs)])


def assert_alike(found, expected, context=""):
    assert found.keys() == expected.keys(), context
    for key in expected:
        assert found[key] == expected[key], f"{key}: {found[key]} != {expected[key]}\n{context}"


def optimized(tracer, function, make_inputs):
    """Trace and optimise, and check that nobody could tell, and that the original is intact."""
    graph = tracer(function, make_inputs())
    before = str(graph.graph)
    result = plait.optimize(graph)
    assert str(graph.graph) == before
    assert type(result.graph).__name__ == type(graph).__name__
    found, expected = (observe(runnable(each), make_inputs()) for each in (result.graph, graph))
    assert_alike(found, expected, f"{tracer.__name__}\n{before}\n{result.graph.graph}")
    return result


def without_collectives(tracer, function, make_inputs):
    result = optimized(tracer, function, make_inputs)
    context = f"{tracer.__name__}\n{result.report}\n{result.graph.graph}"
    assert {finding.outcome for finding in result.findings} == {"removed"}, context
    assert not communication(result.graph), context
    return result


def copies(result):
    return sum("copy" in finding.reason for finding in result.findings)


@contextmanager
def profiled():
    """Afterwards, the list holds the name of each collective that ran."""
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    prefix = "_c10d_functional::"
    events = [each.name for each in profile.function_events if each.name.startswith(prefix)]
    names += [name.removeprefix(prefix).rstrip("_") for name in events if "wait" not in name]


@contextmanager
def logged():
    """Afterwards, the list holds what the backend of `torch.compile` reported."""
    log, handler, lines = logging.getLogger("plait.graph"), BufferingHandler(10_000), []
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield lines
    finally:
        log.removeHandler(handler)
    lines += [record.getMessage() for record in handler.buffer]


def compiled_without_collectives(function, make_inputs, overwrites=False):
    """Check the backend against eager PyTorch, and return its report."""
    torch.compiler.reset()
    compiled = torch.compile(function, backend="plait", fullgraph=True, dynamic=False)
    eager = function
    if overwrites:
        compiled, eager = overwriting(compiled), overwriting_copies(function)
    with logged() as report:
        observe(compiled, make_inputs())
    with profiled() as ran:
        found = observe(compiled, make_inputs())
    context = "\n".join([function.__name__, *report])
    assert_alike(found, observe(eager, make_inputs()), context)
    assert report and not ran, f"{ran}\n{context}"
    return report
