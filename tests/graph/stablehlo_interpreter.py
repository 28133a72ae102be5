"""Asks StableHLO's reference interpreter, which shares no code with XLA or with Plait."""

import re

import numpy as np

from .stablehlo_process import apart
from .stablehlo_text import constant


def interpret(*programs):
    """For each (text, grid): what its function `f` gives on each device, for that one's `given`."""
    return apart("stablehlo_interpreter", "_interpret_all", programs)


def given(device, shape=(6,)):
    """Small enough for any type, never zero, and different everywhere."""
    size = int(np.prod(shape))
    return (1 + device * size + np.arange(size)).reshape(shape)


def _interpret_all(programs):
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    from plait.graph.stablehlo.parsing import new_context

    context = new_context()
    stablehlo.register_interpreter_dialect(context)
    with context, ir.Location.unknown():
        modules = (ir.Module.parse(_with_main(*program)) for program in programs)
        return [
            [np.array(each).tolist() for each in stablehlo.eval_module(module, [])]
            for module in modules
        ]


def _with_main(text, grid):
    takes, gives = re.search(r"@f\(%\w+: (\S+)\) -> (\S+)", text).groups()
    *shape, element = takes.removeprefix("tensor<").removesuffix(">").split("x")
    replicas, partitions = grid
    devices = range(replicas * partitions)
    number = float if "f" in element else int
    inputs = [given(device, [*map(int, shape)]).astype(number) for device in devices]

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
