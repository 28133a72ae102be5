"""Random programs that mix collectives with views and writes, as the source of a function."""

import random

import torch

from tests.frameworks.fx.fx_tracing import ops, total, wait

# Every value is a 4 x 4 tensor, so that any step can take any value.
COLLECTIVES = [
    "total({a}, {group})",
    "wait(ops.all_reduce({a}, 'max', {group}))",
    "wait(ops.broadcast({a}, 0, {group}))",
    "wait(ops.all_gather_into_tensor({a}.contiguous(), 1, {lone}))",
    "wait(ops.reduce_scatter_tensor({a}.contiguous(), 'sum', 1, {lone}))",
    "wait(ops.all_to_all_single({a}.contiguous(), [4], [4], {lone}))",
    "[wait(each) for each in ops.all_reduce_coalesced([{a}, {b}], 'sum', {group})][{bit}]",
]
PURE = ["{a} + {b}", "{a} - 2 * {b}", "torch.relu({a})", "{a}.clone()", "{a}.flip(0)"]
VIEWS = [
    *("{a}.t()", "{a}[:]", "{a}.contiguous()", "{a}.reshape(16).view(4, 4)", "{a}.detach()"),
    *("{a}.type_as({b})", "{a}.unsqueeze(0).unbind()[0]", "torch.cat([{a}, {b}])[4:]"),
]
WRITES = [
    *("{a}.add_(1)", "{a}.mul_(-1)", "{a}.copy_({b} + 1)", "{a}[1].add_(3).expand(4, 4) + 0"),
    "{a}.copy_(total({a}, {group}))",
]


def generate(seed, steps=10, lone="0", groups=("0",), kinds=(COLLECTIVES, PURE, VIEWS, WRITES)):
    """A function of two tensors, and its source."""
    rng, names, lines = random.Random(seed), ["x", "y"], []
    # One write forces copies of much before it, so some programs have few or none.
    weights = [4, 2, 3, rng.choice([0, 1, 2])]
    for index in range(steps):
        kind = rng.choices(kinds, weights)[0] if index != steps // 2 else kinds[0]
        a, b = rng.choice(names[-3:]), rng.choice(names)
        a, b = (a, b) if rng.random() < 0.7 else (b, a)
        group, bit = repr(rng.choice(groups)), rng.randrange(2)
        step = rng.choice(kind).format(a=a, b=b, group=group, lone=repr(lone), bit=bit)
        names.append(f"v{index}")
        lines.append(f"{names[-1]} = {step}")
    # The sum reads every value, so that a wrong one shows even if it is not returned.
    outputs = [*rng.sample(names[2:], 2), " + ".join(names)]
    source = "\n    ".join(["def program(x, y):", *lines, f"return [{', '.join(outputs)}]"])
    scope = {"torch": torch, "ops": ops, "total": total, "wait": wait, "__name__": __name__}
    exec(source, scope)
    return scope["program"], source
