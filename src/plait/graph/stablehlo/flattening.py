"""Brings collectives out of called functions and loops' conditions, to where a token can follow."""

from jaxlib.mlir import ir

from plait.graph.stablehlo.editing import (
    Builder,
    Operation,
    also_return,
    attribute,
    body,
    replace,
    unsharded_attributes,
    within,
)
from plait.graph.stablehlo.groups import COLLECTIVES


def flatten(module: Operation) -> None:
    """For a module of JAX's, whose functions do not recurse."""
    with module.context, module.location:
        functions = {attribute(op, "sym_name").value: op for op in within(module, "func.func")}
        communicates: dict[str, bool] = {}
        for name in functions:
            _inline_into(name, functions, communicates)
        _erase_unused(module, {name: op for name, op in functions.items() if communicates[name]})
        for loop in reversed(within(module, "stablehlo.while")):
            if any(op.name in COLLECTIVES or within(op, *COLLECTIVES) for op in body(loop)):
                _move_condition(loop)


def _inline_into(name: str, functions: dict[str, Operation], communicates: dict[str, bool]) -> bool:
    if name not in communicates:
        for call in within(functions[name], "func.call"):
            if _inline_into(callee := attribute(call, "callee").value, functions, communicates):
                replace(call, Builder(call).copy_body(functions[callee], call.operands))
        communicates[name] = bool(within(functions[name], *COLLECTIVES))
    return communicates[name]


def _erase_unused(module: Operation, functions: dict[str, Operation]) -> None:
    """Composites and custom calls name functions too."""
    named = set()
    for op in within(module, "stablehlo.composite", "stablehlo.custom_call"):
        symbols = [attribute(op, "decomposition"), *(attribute(op, "called_computations") or ())]
        named |= {symbol.value for symbol in symbols if symbol is not None}
    for name, function in functions.items():
        if (
            name not in named
            and getattr(attribute(function, "sym_visibility"), "value", "") == "private"
        ):
            function.erase()


def _move_condition(loop: Operation) -> None:
    """Evaluate the condition before the loop and at the end of its body, and carry the answer."""
    build, last = Builder(loop), body(loop, 1)[-1]
    (first,) = build.copy_body(loop, loop.operands)
    (again,) = Builder(last).take_body(loop, last.operands)
    also_return(loop, 1, again)
    answers = [region.blocks[0].add_argument(first.type, loop.location) for region in loop.regions]
    body(loop)[-1].operands[0] = answers[0]
    operands = [*loop.operands, first]
    kinds: list[ir.Type] = [operand.type for operand in operands]
    moved = build.make(loop.name, kinds, operands, unsharded_attributes(loop), regions_of=loop)
    replace(loop, list(moved.results)[:-1])
