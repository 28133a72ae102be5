"""Reading and changing MLIR operations.

An erased operation's wrapper dangles, so passes collect first and never touch what they erase.
The bindings raise at the value of a complex constant, so attributes are read only by name.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

from jaxlib.mlir import ir

Operation: TypeAlias = ir.Operation
Value: TypeAlias = "ir.Value[Any]"

SHARDINGS = ("sdy.sharding", "mhlo.sharding")


def within(root: Operation, *names: str) -> list[Operation]:
    """The operations under `root` in the order of the text, or only those with one of `names`."""
    found: list[Operation] = []

    def visit(op: Operation) -> ir.WalkResult:
        if (not names or op.name in names) and op != root:
            found.append(op)
        return ir.WalkResult.ADVANCE

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def ancestors(op: Operation) -> Iterator[Operation]:
    while parent := op.parent:
        yield (op := parent)


def body(op: Operation, region: int = 0) -> list[Operation]:
    """The last is the terminator."""
    return [each.operation for each in op.regions[region].blocks[0].operations]


def producer(value: Value) -> Operation | None:
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def users(value: Value) -> list[Operation]:
    return [use.owner.operation for use in value.uses]


def attribute(op: Operation, name: str) -> Any:
    return op.attributes.get(name)


def integer(value: int) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)


def shape_of(value: Value) -> list[int]:
    return cast(list[int], value.type.shape)


def is_static(value: Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType) and value.type.has_static_shape


def shaped(value: Value, shape: Sequence[int]) -> ir.Type:
    """The type of `value` with another shape."""
    return ir.RankedTensorType.get(list(shape), value.type.element_type)


class Builder:
    """Makes operations just before `anchor`, with its location."""

    def __init__(self, anchor: Operation) -> None:
        self._anchor = anchor

    def make(
        self,
        name: str,
        types: Iterable[ir.Type],
        operands: Iterable[Value],
        attributes: Mapping[str, ir.Attribute] | None = None,
        regions_of: Operation | None = None,
    ) -> Operation:
        """The new operation takes the blocks of `regions_of` away from it."""
        donors = list(regions_of.regions) if regions_of else []
        op = Operation.create(
            name,
            list(types),
            list(operands),
            dict(attributes or {}),
            regions=len(donors),
            loc=self._anchor.location,
            ip=ir.InsertionPoint(self._anchor),
        ).operation
        for donor, region in zip(donors, op.regions, strict=True):
            for block in list(donor.blocks):
                block.append_to(region)
        return op

    def value(self, name: str, kind: ir.Type, *operands: Value, **attributes: Any) -> Value:
        return self.make(f"stablehlo.{name}", [kind], operands, attributes).result

    def zeros(self, kind: Any) -> Value:
        element = kind.element_type
        if isinstance(element, ir.ComplexType):
            real = ir.RankedTensorType.get(kind.shape, element.element_type)
            return self.convert(self.zeros(real), kind)
        zero = "0" if isinstance(element, ir.IntegerType) else "0.0"
        return self.value("constant", kind, value=ir.Attribute.parse(f"dense<{zero}> : {kind}"))

    def constant_like(self, op: Operation) -> Value:
        """From the constant of another dialect, by way of text."""
        text = str(op.get_asm(print_generic_op_form=True, use_local_scope=True))
        twin = Operation.parse(text.replace(op.name, "stablehlo.constant", 1)).operation
        ir.InsertionPoint(self._anchor).insert(twin)
        return twin.result

    def convert(self, value: Value, kind: ir.Type) -> Value:
        return value if value.type == kind else self.value("convert", kind, value)

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if shape_of(value) == list(shape):
            return value
        return self.value("reshape", shaped(value, shape), value)

    def move_axis(self, value: Value, source: int, target: int) -> Value:
        if source == target:
            return value
        order = [axis for axis in range(len(shape_of(value))) if axis != source]
        order.insert(target, source)
        kind = shaped(value, [shape_of(value)[axis] for axis in order])
        return self.value("transpose", kind, value, permutation=ir.DenseI64ArrayAttr.get(order))

    def copy_body(self, op: Operation, arguments: Iterable[Value]) -> list[Value]:
        """Repeat the first region of `op` here, and give what it returns."""
        twin = op.clone(ir.InsertionPoint(self._anchor)).operation
        results = self.take_body(twin, arguments)
        twin.erase()
        return results

    def take_body(self, op: Operation, arguments: Iterable[Value]) -> list[Value]:
        """As `copy_body`, but `op` is left with only its terminator."""
        for parameter, argument in zip(op.regions[0].blocks[0].arguments, arguments, strict=True):
            parameter.replace_all_uses_with(argument)
        *steps, terminator = body(op)
        for step in steps:
            step.move_before(self._anchor)
        return list(terminator.operands)


def replace(op: Operation, values: Iterable[Value]) -> None:
    for result, value in zip(op.results, list(values), strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def also_return(op: Operation, region: int, value: Value) -> None:
    terminator = body(op, region)[-1]
    Builder(terminator).make(terminator.name, [], [*terminator.operands, value])
    terminator.erase()


def unsharded_attributes(op: Operation) -> dict[str, ir.Attribute]:
    """For a successor with other results, which the old hints about sharding would not fit."""
    return {name: value for name, value in op.attributes.items() if name not in SHARDINGS}
