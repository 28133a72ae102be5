"""What `torch.compile(backend="plait")` says of the collectives that Dynamo leaves out."""

import linecache
import logging
import sys
from logging.handlers import BufferingHandler

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.nn import functional as nn

from plait.graph.fx import _compat
from tests.frameworks.fx.fx_checks import Checks
from tests.frameworks.fx.fx_tracing import logged
from tests.frameworks.pytorch.ranks import join

check = Checks()


def reported(function, *inputs, backend="plait"):
    """The source line and the text of each report of a kept call."""
    torch.compiler.reset()
    with logged() as report:
        torch.compile(function, backend=backend)(*(inputs or (torch.ones(4), torch.ones(4))))
    found = []
    for line in report:
        if " removed: " not in line:
            where, text = line.split(": ", 1)
            file, number = where.rsplit(":", 1)
            found.append((linecache.getline(file, int(number)).strip(), text))
    return found


def lines(function, *inputs):
    return [line for line, _ in reported(function, *inputs)]


def only_calling(call, file):
    with open(file, "w") as source:
        source.write(text := f"def function(x, y):\n    {call}\n")
    scope = {"dist": dist, "nn": nn, "__name__": "program"}
    exec(compile(text, file, "exec"), scope)
    return scope["function"]


UNTRACED = {
    "dist.all_reduce(x, async_op=True).wait()": "leave out async_op",
    "dist.all_gather_into_tensor(y, x, async_op=True).wait()": "leave out async_op",
    "dist.broadcast(x, 0)": "_functional_collectives.broadcast",
    "dist.all_to_all([y], [x])": "_functional_collectives.all_to_all_single",
    "dist.all_reduce_coalesced([x, y])": "_functional_collectives.all_reduce_coalesced",
    "dist.barrier()": "only if dist.get_world_size(group) > 1",
    "dist.reduce(x, 0)": "only if dist.get_world_size(group) > 1",
    "dist.gather(x, [y])": "copy its input",
    "nn.all_reduce(x)": "_functional_collectives.all_reduce",
    "nn.scatter([x])": "copy its input",
}


@check
def a_function_that_yields_no_graph_is_reported_with_advice():
    for backend in ("gloo", "plait"):
        join(f"{backend}.store", backend=backend)
        for index, (call, advice) in enumerate(UNTRACED.items()):
            ((line, text),) = reported(only_calling(call, f"{backend}_{index}.py"))
            name = call.partition("(")[0].replace("nn.", "dist.nn.functional.")
            assert line == call and text.startswith(f"{name} kept: ") and advice in text, text


@check
def each_place_is_reported_once_and_later_calls_run_nothing_of_the_report():
    def helper(x):
        dist.broadcast(x, 0)

    def function(x, y):
        helper(x)
        helper(y)
        dist.broadcast(y, 0)

    assert lines(function) == ["dist.broadcast(x, 0)", "dist.broadcast(y, 0)"]
    assert lines(function) == []
    compiled, x, files = torch.compile(function, backend="plait"), torch.ones(4), set()
    compiled(x, x.clone())
    sys.setprofile(torch.compiler.disable(lambda frame, *_: files.add(frame.f_code.co_filename)))
    try:
        compiled(x, x.clone())
    finally:
        sys.setprofile(None)
    assert __file__ in files and not any("graph/fx" in file for file in files), files


@check
def a_function_that_dynamo_gives_up_has_its_other_calls_reported():
    def function(x, y):
        dist.barrier()
        if y is None:
            return
        if x is not None:
            dist.all_reduce(y)
            nn.all_reduce(x)
            functional.all_gather_single(x, 0, dist.group.WORLD).wait()
        if dist.get_world_size() > 1:
            dist.broadcast(x, 0)
        if dist.get_world_size() == 1:
            return
        dist.reduce(x, 0)

    found = dict(reported(function))
    assert found.keys() == {
        "dist.barrier()",
        "dist.all_reduce(y)",
        "nn.all_reduce(x)",
        "functional.all_gather_single(x, 0, dist.group.WORLD).wait()",
    }
    assert "cannot resume" in found["dist.all_reduce(y)"]


@check
def a_break_in_a_loop_reports_the_loop_and_not_what_was_compiled_before():
    def function(x, y):
        dist.all_reduce(y)
        torch._dynamo.graph_break()
        for _ in range(2):
            torch._dynamo.graph_break()
            dist.all_reduce(x)
            dist.all_gather_into_tensor(x, x)  # Dynamo compiles its wrapper, so this one goes.

    assert lines(function) == ["dist.all_reduce(x)"]


@check
def a_break_in_a_try_block_does_so_too():
    def function(x, y):
        dist.all_reduce(y)
        try:
            dist.barrier()
        finally:
            dist.all_reduce(x)

    assert lines(function) == ["dist.barrier()", "dist.all_reduce(x)"]


@check
def a_collective_that_is_compiled_by_itself_is_reported_at_its_caller():
    ((line, text),) = reported(dist.broadcast, torch.ones(4), 0)
    assert line.startswith("torch.compile(") and text.startswith("dist.broadcast kept")


@check
def what_calls_no_collective_is_silent_as_are_other_backends():
    def function(x, y):
        torch._dynamo.graph_break()
        if dist.get_world_size() > 1:
            dist.barrier()

    def theirs(x, y):
        dist.barrier()

    assert reported(function) == reported(theirs, backend="eager") == []
    assert lines(theirs) == ["dist.barrier()"]


@check
def dynamos_log_has_what_the_program_asked_for():
    def function(x, y):
        dist.barrier()

    logging.getLogger(_compat.GRAPH_BREAK_LOGGER).addHandler(handler := BufferingHandler(100))
    assert lines(function) and not handler.buffer
    torch._logging.set_logs(graph_breaks=True)
    assert lines(only_calling("dist.barrier()", "asked.py")) and handler.buffer
    torch._logging.set_logs()
    torch.compile(lambda x: x.t(), backend="plait")(torch.ones(2, 2))
    assert lines(only_calling("dist.barrier()", "reset.py"))


test_on_one_rank = check.as_test()
