"""Recognises the operator in the body of a reducing collective."""

from jaxlib.mlir import ir

from plait.graph.stablehlo.editing import Operation, body

_OPERATORS = {
    "stablehlo.add": "sum",
    "stablehlo.multiply": "prod",
    "stablehlo.minimum": "min",
    "stablehlo.maximum": "max",
    "stablehlo.and": "band",
    "stablehlo.or": "bor",
    "stablehlo.xor": "bxor",
}
_ON_BOOLEANS = {"sum": "bor", "max": "bor", "prod": "band", "min": "band"}


def operator_of(op: Operation) -> str | None:
    """By the communicator's name for it. Any of them gives the same in whichever order."""
    steps, arguments = body(op), op.regions[0].blocks[0].arguments
    if len(steps) != 2 or steps[0].name not in _OPERATORS:
        return None
    step, terminator = steps
    if set(step.operands) != set(arguments) or list(terminator.operands) != list(step.results):
        return None
    operator = _OPERATORS[step.name]
    is_boolean = step.result.type.element_type == ir.IntegerType.get_signless(1)
    return _ON_BOOLEANS.get(operator, operator) if is_boolean else operator
