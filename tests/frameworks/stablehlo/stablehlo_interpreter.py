"""Asks StableHLO's reference interpreter, which shares no code with XLA or with Plait."""

import os
import re

import numpy as np

from tests.frameworks.stablehlo.stablehlo_process import apart
from tests.frameworks.stablehlo.stablehlo_text import constant

# It has a thread for each core, and a process keeps its thread until it ends. So processes that
# wait for each other must be neighbours, and no more than this many, or it aborts.
MAX_JOINED = len(os.sched_getaffinity(0))


def interpret(*programs):
    """For each (text, grid): what its function `f` gives on each device, for `inputs_of`."""
    return apart("stablehlo_interpreter", "_interpret_all", programs)


def inputs_of(text, grid):
    """For each device. Small enough for any integer type, never zero, and different everywhere."""
    *shape, element = re.search(r"@f\(%\w+: tensor<(\w+)>", text)[1].split("x")
    shape = (grid[0] * grid[1], *map(int, shape))
    return np.arange(1, 1 + np.prod(shape), dtype=element.replace("i", "int")).reshape(shape)


def _interpret_all(programs):
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    from plait.graph.stablehlo.parsing import new_context

    context = new_context()
    context.enable_multithreading(True)  # Its threads make types, which takes the context's locks.
    stablehlo.register_interpreter_dialect(context)
    with context, ir.Location.unknown():
        modules = (ir.Module.parse(_with_main(*program)) for program in programs)
        return [
            [np.array(each).tolist() for each in stablehlo.eval_module(module, [])]
            for module in modules
        ]


def _with_main(text, grid):
    takes, gives = re.search(r"@f\(%\w+: (\S+)\) -> (\S+)", text).groups()
    element = takes.removesuffix(">").rpartition("x")[2]
    replicas, partitions = grid
    devices = range(replicas * partitions)
    inputs = inputs_of(text, grid)

    def each(form):
        return ", ".join(form.format(device) for device in devices)

    programs = ", ".join([f"[{', '.join(['@f'] * partitions)}]"] * replicas)
    main = [
        f"func.func @main() -> ({each(gives)}) {{",
        *(f"%in{device} = {constant(inputs[device], element)}" for device in devices),
        f'{each("%out{}")} = "interpreter.run_parallel"({each("%in{}")})',
        f"{{programs = [{programs}]}} : ({each(takes)}) -> ({each(gives)})",
        f"return {each('%out{}')} : {each(gives)}",
    ]
    return "\n".join([text[: text.rindex("}")], *main, "}}"])
