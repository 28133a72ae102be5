"""On two ranks: what communicates stays, and a graph for a group of one serves no larger one."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.nn import functional as nn

import plait
from tests.frameworks.fx import fx_cases as cases
from tests.frameworks.fx.fx_checks import Checks
from tests.frameworks.fx.fx_programs import generate
from tests.frameworks.fx.fx_tracing import (
    TRACERS,
    Wrapper,
    logged,
    numbers,
    optimized,
    profiled,
    runnable,
    total,
    with_make_fx,
)
from tests.frameworks.pytorch.ranks import join

check = Checks(size=2)


def own_group():
    return dist.new_subgroups(1)[0].group_name


def own_inputs():
    return [each + 5 * dist.get_rank() for each in cases.plain()]


@check
def only_the_collectives_of_the_group_of_one_go():
    lone = own_group()

    def function(x, y):
        return [total(total(x, lone) + 1) * total(y, lone)]

    expected = (2 * numbers(4, 4) + 7) * own_inputs()[1]
    graphs = [torch.compile(function, backend="plait", fullgraph=True)]
    for tracer in TRACERS:
        result = optimized(tracer, function, own_inputs)
        assert [each.outcome for each in result.findings] == ["removed", "kept", "removed"]
        assert result.findings[1].reason == "group '0' has 2 ranks"
        graphs.append(runnable(result.graph))
    for graph in graphs:
        graph(*own_inputs())
        with profiled() as ran:
            (found,) = graph(*own_inputs())
        assert torch.equal(found, expected) and ran == ["all_reduce"]


@check
def random_programs_mix_both_groups():
    lone, outcomes = own_group(), set()
    for seed in range(15):
        function, _ = generate(seed, lone=lone, groups=("0", lone))
        outcomes |= {
            each.outcome for each in optimized(with_make_fx, function, own_inputs).findings
        }
    assert outcomes == {"removed", "kept"}


@check
def only_the_calls_of_the_group_of_one_are_reported_outside_graphs():
    lone = dist.new_subgroups(1)[0]

    def breaks(x, group):
        dist.all_reduce(x, group=group, async_op=True).wait()
        dist.barrier()

    def given_up(x, group):
        nn.all_reduce(x, group=group)
        dist.barrier(group)
        dist.barrier()

    for function, expected in [
        (breaks, ["dist.all_reduce"]),
        (given_up, ["dist.nn.functional.all_reduce", "dist.barrier"]),
    ]:
        for group, names in [(None, []), (dist.group.WORLD, []), (lone, expected)]:
            torch.compiler.reset()
            with logged() as report:
                torch.compile(function, backend="plait")(numbers(4), group)
            assert [line.split()[1] for line in report] == names, report


def plus_one(x):
    return total(x + 1)


@check
def a_compiled_function_follows_its_group_as_that_is_made_anew():
    rank, x = dist.get_rank(), numbers(4, 4)
    compiled = torch.compile(plus_one, backend="plait", fullgraph=True)
    for turn in range(2):
        join(f"follow-{turn}-{rank}.store")
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            compiled(x)
        with profiled() as ran:
            assert torch.equal(compiled(x), x + 1)
        assert not ran
    join("follow.store", rank, 2)
    assert torch.equal(compiled(x), 2 * (x + 1))


@check
def the_cache_on_disk_tells_a_group_of_one_from_a_larger_one():
    rank, x = dist.get_rank(), numbers(3, 5)

    def compile_afresh():
        torch.compiler.reset()
        counters.clear()
        result = torch.compile(plus_one, backend="plait", fullgraph=True)(x)
        return result, counters["inductor"]["fxgraph_cache_hit"]

    join(f"cache-{rank}.store")
    compile_afresh()
    result, hits = compile_afresh()
    assert torch.equal(result, x + 1) and hits == 1
    join("cache.store", rank, 2)
    assert torch.equal(compile_afresh()[0], 2 * (x + 1))


@check
def a_function_compiled_ahead_of_time_keeps_its_collectives():
    rank, x = dist.get_rank(), numbers(4, 4)
    join(f"ahead-{rank}.store")
    with pytest.warns(UserWarning, match="without guards"):
        ahead = torch.compile(plus_one, backend="plait", fullgraph=True).aot_compile(((x,), {}))
    join("ahead.store", rank, 2)
    assert torch.equal(ahead(x), 2 * (x + 1))


@check
def an_optimised_graph_refuses_a_larger_group_before_it_changes_anything():
    def function(x):
        return total(x.add_(1))

    rank = dist.get_rank()
    join(f"refuse-{rank}.store")
    program = plait.optimize(torch.export.export(Wrapper(function), (numbers(4),))).graph
    torch.export.save(program, f"program-{rank}.pt2")
    graphs = [
        plait.optimize(with_make_fx(function, [numbers(4)])).graph,
        torch.export.load(f"program-{rank}.pt2").module(),
        program.run_decompositions({}).module(),
        torch.compile(program.module()),
    ]
    for graph in graphs:
        assert torch.equal(graph(numbers(4)), numbers(4) + 1)
    join("refuse.store", rank, 2)
    for graph in graphs:
        with pytest.raises(plait.PlaitError, match="of one rank, and here it has 2 ranks"):
            graph(x := numbers(4))
        assert torch.equal(x, numbers(4))
    dist.destroy_process_group()
    with pytest.raises(plait.PlaitError, match="no group has that name"):
        graphs[0](numbers(4))


test_on_two_ranks = check.as_test()
