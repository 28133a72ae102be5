"""What a kernel is compiled for. The algorithm, the rank and the lengths are only its data."""

from enum import Enum
from typing import NamedTuple

from plait.compiler.plan import Plan, Precision, Protocol
from plait.gpu import layout
from plait.planner.spec import CallSpec

_TYPES = {
    **{name: name for name in ("float16", "bfloat16", "float32", "float64")},
    **{f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "bool": "int1",
    "complex32": "float16",
    "complex64": "float32",
    "complex128": "float64",
}
_BYTES, _HALVES = ("int8", "uint8"), ("int16", "uint16", "float16", "bfloat16")
USUAL_TYPES = ("float32", "bfloat16", "float16")
_BITWISE = ("band", "bor", "bxor")
_ON_BOOLEANS = {"sum": "bor", "max": "bor", "prod": "band", "min": "band"}


class Arithmetic(NamedTuple):
    """In the words of plait.gpu.primitives.arithmetic."""

    type: str
    op: str
    averages: bool


def find_arithmetic(type_name: str, op: str) -> Arithmetic | None:
    """For an operator that the type has. None if only the host can compute it."""
    kind = _TYPES.get(type_name)
    if not kind or (op == "avg" and "int" in kind) or (op == "prod" and "complex" in type_name):
        return None
    if type_name == "bool":
        op = _ON_BOOLEANS.get(op, op)
    elif op in _BITWISE:
        kind = "int64"
    elif op in ("sum", "prod"):  # They wrap, so the sign makes no difference.
        kind = kind.removeprefix("u")
    return Arithmetic(kind, "sum" if op == "avg" else op, op == "avg")


def check_arithmetic(type_name: str, op: str, precision: Precision) -> None:
    """Refuse what a communicator's calls would, for those who name a kernel without a call."""
    CallSpec("all_reduce", type_name, op).check(precision)


class Lengths(Enum):
    """How a kernel learns the lengths of the blocks."""

    EVEN = 0  # One argument.
    COUNTED = 1  # An argument for each rank, or in an alltoallv for each rank and side.
    DYNAMIC = 2  # From the routing table and the peers.


class Loop(NamedTuple):
    """A thread's loads in flight: so many of a source, and of so many sources after that."""

    accesses: int
    ahead: int


class Variant(NamedTuple):
    """The defaults are the kernel that also serves all calls without arithmetic, of any type."""

    protocol: Protocol
    type: str = "float32"
    op: str = "sum"
    precision: Precision = Precision.exact
    dynamic: bool = False

    @property
    def copying(self) -> Loop:
        if self.protocol is Protocol.ll:
            return Loop(2, 0)
        return Loop(4 if self.precision or self.dynamic else 8, 0)

    @property
    def computing(self) -> Loop:
        """As many as fit in 64 registers. Each element has one, so short types leave fewer."""
        if self.precision:
            return Loop(1, 0)
        if self.type in _BYTES:
            return Loop(1, 1)
        is_crowded = self.op != "sum" and self.type in (*_HALVES, "int64")
        return Loop(1 if self.protocol is Protocol.ll or is_crowded else 2, 2)

    def __str__(self) -> str:
        words = [self.protocol.name, f"{self.op} of {self.type}"]
        if self.precision:
            words.append(self.precision.name)
        if self.dynamic:
            words.append("dynamic")
        return ", ".join(words)


def variant_of(plan: Plan, arithmetic: Arithmetic | None, lengths: Lengths) -> Variant:
    variant = Variant(plan.protocol, precision=plan.precision, dynamic=lengths is Lengths.DYNAMIC)
    if arithmetic and (plan.reduces or plan.precision):
        return variant._replace(type=arithmetic.type, op=arithmetic.op)
    return variant


def variants_for(arithmetic: Arithmetic, precision: Precision) -> list[Variant]:
    """Every kernel that a call with this arithmetic and precision may get, at any length."""
    if precision is Precision.bf16 and arithmetic.type != "float32":  # It would save nothing.
        precision = Precision.exact
    protocols = [Protocol.simple] if precision else list(layout.SLOTS)
    variants = [Variant(each, arithmetic.type, arithmetic.op, precision) for each in protocols]
    dynamic = variants[0] if precision else Variant(Protocol.simple)
    return [*variants, dynamic._replace(dynamic=True)]
