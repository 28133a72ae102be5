"""Functions of two 4 x 4 tensors, whose collectives are all in the default group."""

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from tests.frameworks.fx.fx_tracing import numbers, ops, total, wait


def plain():
    return [numbers(4, 4), numbers(4, 4) + 1]


def transposed():
    return [numbers(4, 4).t(), numbers(5, 8)[1:, ::2]]


def floats():
    return [each.double() for each in plain()]


def leaves():
    return [each.requires_grad_() for each in floats()]


def functional_forms(x, y):
    world = dist.group.WORLD
    return [
        *(functional.all_reduce(x, each, world) for each in ("sum", "product", "min", "max")),
        functional.all_reduce(x.double(), "avg", world),
        functional.broadcast(x, 0, world),
        *(functional.all_gather_single(x, axis, world) for axis in (0, 1)),
        *(functional.reduce_scatter_single(x, "sum", axis, world) for axis in (0, 1)),
        functional.all_to_all_single(x, None, None, world),
        functional.all_to_all_single(y, [4], [4], world),
        *functional.all_reduce_coalesced([x, y, x], "sum", world),
        *functional.all_gather_single_coalesced([x, y], world),
        *functional.reduce_scatter_single_coalesced([y, x], "sum", [0, 0], world),
    ]


def differentiable_forms(x, y):
    world, autograd = dist.group.WORLD, torch.ops._c10d_functional_autograd
    return [
        functional.all_reduce(x * y, "sum", world) * x,
        functional.all_gather_single(x, 0, world) * y,
        functional.reduce_scatter_single(y, "sum", 0, world),
        functional.all_to_all_single(x, None, None, world) @ y,
        *functional.all_reduce_coalesced([x * 2, y], "sum", world),
        wait(autograd.all_gather_into_tensor(x, 1, "0")) * y,
        wait(autograd.reduce_scatter_tensor(x, "sum", 1, "0")) * y,
        wait(autograd.all_to_all_single(x, [4], [4], "0")) * y,
    ]


def in_place_forms(x, y):
    a, b, c, d = x + 1, x + 2, x + 3, y + 4
    wait(ops.all_reduce_(a, "sum", "0"))
    wait(ops.broadcast_(b, 0, "0"))
    for each in ops.all_reduce_coalesced_([c, d], "sum", "0"):
        wait(each)
    return [a, b, c, d]


def out_forms(x, y):
    a, b = x.new_zeros(4, 4), x.new_zeros(4, 4)
    wait(ops.all_gather_into_tensor_out(x, 1, "0", out=a))
    wait(ops.reduce_scatter_tensor_out(y, "sum", 1, "0", out=b))
    return [a, b]


def classic_forms(x, y):
    a, b, c, d = x * 2, x.new_zeros(4, 4), x.new_zeros(4, 4), x.new_zeros(4, 4)
    dist.all_reduce(a)
    dist.all_reduce(y)
    dist.all_gather_single(b, a)
    dist.reduce_scatter_single(c, x)
    dist.all_to_all_single(d, a)
    return [a, b, c, d]


def returns_an_input(x, y):
    return [total(x), total(y).view(16), total(total(x))[1]]


def returns_both_sides(x, y):
    a = x + y
    return [a, total(a)]


def returns_two_results(x, y):
    a = x - y
    return [total(a), total(a).t()]


def returns_a_part(x, y):
    return [total((x * y)[2:])]


def writes_the_operand(x, y):
    a = x + y
    b = total(a)
    a[0].add_(5)
    return [a * b]


def writes_the_result(x, y):
    a = x + y
    b = total(a)
    b.view(16).mul_(3)
    return [a - b]


def writes_an_input(x, y):
    a, b = total(x), total(y)
    x.add_(1)
    b += 2
    return [a + b]


def writes_before_storing_back(x, y):
    a = x + y
    b = total(a)
    a.zero_()
    a.copy_(b)
    return [a + 1]


def hides_a_view(x, y):
    a = x + y
    b = total(a)
    a.type_as(x).reshape(4, 4).add_(1)
    return [b * 2]


def changes_the_shape_in_place(x, y):
    a = x + y
    b = total(a)
    a.t_()
    return [a - b]


def views_a_transposed_operand(x, y):
    return [total((x + y).t()).view(16) + 1, total(x[:1].expand(4, 4)) * 2, total(x[:1].t())]


ALIASING = (
    *(returns_an_input, returns_both_sides, returns_two_results, returns_a_part),
    *(writes_the_operand, writes_the_result, writes_an_input, writes_before_storing_back),
    *(hides_a_view, changes_the_shape_in_place, views_a_transposed_operand),
)


def holds_a_copy_of_an_input(x, y):
    return [total(x) * total(y)]


def holds_the_operand_of_an_output(x, y):
    a = x - y * 2
    return [total(torch.relu(x + y)), total(a), a * a]


def holds_a_copy_of_an_output(x, y):
    a = x + y
    b = total(a)
    return [a, b @ b]


# Autograd holds one side of a collective, and the caller has the other.
HOLDING = (holds_a_copy_of_an_input, holds_the_operand_of_an_output, holds_a_copy_of_an_output)


def chain(x, y):
    for _ in range(3):
        x = total(torch.relu(total(x @ y)) + 1)
    return [x]


def branches(x, y):
    return [torch.cond(x.sum() > 0, lambda a: total(a), lambda a: total(a * 2) + 1, (y,))]
