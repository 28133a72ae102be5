"""What a call asks of the planner, and the rules for its type, operator and precision.

The rules turn a `CallSpec` into a `PlanKey`, and that, with the settings, into `Constraints`. A
communicator makes its keys in native/bindings/invocation.cpp, since a repeated call runs no Python.
"""

import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from plait.compiler.plan import Precision, Protocol
from plait.language import Algorithm, Schedule
from plait.language.collectives import COLLECTIVES, OPERATORS, REDUCTIONS, operators_of
from plait.language.composition import Composer
from plait.planner.quantization import QUANTIZABLE, Quantization

_QUANTIZABLE_TYPES = ("float32", "bfloat16", "float16")


class Rounding(IntEnum):
    """What a call asks of partial sums."""

    ANY = 0
    SELDOM = 1  # bfloat16, which has float32's range: once, or else once for each level.
    ONCE = 2  # No partial sums, because they could overflow where the result does not.
    WIDE = 3  # As ONCE, or else with partial sums in a type that has float32's range.


@dataclass(frozen=True)
class Constraints:
    """What the caller or the settings have fixed. None leaves the choice to the planner."""

    algorithm: object = None  # A name, an algorithm or a schedule.
    protocol: Protocol | None = None
    channels: int | None = None
    rounding: int = Rounding.ANY  # Yields to `algorithm`.
    is_alltoallv: bool = False
    in_rank_order: bool = False  # Yields to nothing, and with it any `rounding` means once.
    quantization: Quantization | None = None
    may_be_exact: bool = False  # `quantization` is the setting's, and so only for a gain.
    threads: int = 1  # The most that a rank may use.
    forces_threads: bool = False  # It uses them all, whatever the length.

    def __post_init__(self) -> None:
        if not isinstance(self.algorithm, str | Algorithm | Composer | Schedule | None):
            raise TypeError(
                f"algorithm must be a name, an algorithm or a schedule, not {self.algorithm!r}"
            )


class PlanKey(NamedTuple):
    """What the rules make of a call: all that its plan depends on, but for the length."""

    collective: str
    root: int = 0
    rounding: int = Rounding.ANY
    is_alltoallv: bool = False
    algorithm: Any = None
    in_rank_order: bool = False
    element_bytes: int = 0  # Zero for a call that must be exact.
    precision: int = Precision.exact  # The call's own. Without one, PLAIT_PRECISION counts.

    def constraints(
        self,
        algorithm: object = None,
        protocol: Protocol | None = None,
        channels: int | None = None,
        allowed: Precision = Precision.exact,
        threads: int = 1,
    ) -> Constraints:
        """The arguments are the settings'. The call's own algorithm and precision overrule them."""
        wanted = Precision(self.precision or allowed) if self.element_bytes else Precision.exact
        return Constraints(
            algorithm if self.algorithm is None else self.algorithm,
            protocol,
            channels,
            self.rounding,
            self.is_alltoallv,
            self.in_rank_order,
            quantization=Quantization(wanted, self.element_bytes) if wanted else None,
            may_be_exact=bool(wanted) and not self.precision,
            threads=threads,
        )


@dataclass(frozen=True)
class CallSpec:
    """`dtype` is a type's name. `op` counts only for a reduction."""

    collective: str
    dtype: str = "float32"
    op: str = "sum"
    has_counts: bool = False

    def check(self, precision: Precision = Precision.exact) -> None:
        """Refuse what a communicator would."""
        if not isinstance(self.dtype, str):
            raise TypeError(f"dtype must be a type's name, such as 'float16', not {self.dtype!r}")
        if self.op not in OPERATORS:
            raise ValueError(f"unknown op {self.op!r}: choose from {', '.join(OPERATORS)}")
        if self.reduces and self.op not in operators_of(self.dtype):
            raise ValueError(f"there is no {self.op} of {self.dtype}")
        if self.has_counts and self.collective in ("all_reduce", "reduce", "broadcast"):
            raise ValueError(f"{self.collective} takes no counts")
        if precision and (reason := self.why_exact()):
            raise ValueError(reason)

    def plan_key(self, root: int = 0, reproducible: bool = False) -> PlanKey:
        """For an exact call that names no algorithm."""
        return PlanKey(
            self.collective,
            root,
            self.rounding,
            self.is_alltoallv,
            in_rank_order=reproducible and self.depends_on_order,
        )

    @property
    def reduces(self) -> bool:
        return issubclass(COLLECTIVES[self.collective], REDUCTIONS)

    @property
    def is_alltoallv(self) -> bool:
        """Whether each rank knows only the lengths that it sends and receives."""
        return self.has_counts and self.collective == "all_to_all"

    @property
    def depends_on_order(self) -> bool:
        """Whether the order of its arithmetic can change the result's bits."""
        return self._rounds and not self._is_integer

    @property
    def rounding(self) -> Rounding:
        if not self._rounds:
            return Rounding.ANY
        if self.dtype == "bfloat16":
            return Rounding.SELDOM
        if self.dtype == "float16" or self.dtype.startswith("float8"):
            return Rounding.ONCE if self.op == "prod" else Rounding.WIDE
        is_average = self._is_integer and self.op == "avg"
        return Rounding.ONCE if self.dtype == "complex32" or is_average else Rounding.ANY

    @property
    def element_bytes(self) -> int:
        """From the bits in the type's name. A bool has none there, and takes a byte."""
        bits = re.search(r"\d+", self.dtype)
        return max(int(bits[0]) // 8, 1) if bits else 1

    def why_exact(self) -> str | None:
        """Why it can have no precision."""
        if self.collective not in QUANTIZABLE:
            return f"a precision is for {', '.join(QUANTIZABLE)}, not {self.collective}"
        if self.dtype not in _QUANTIZABLE_TYPES:
            return f"a precision is for float32, bfloat16 and float16, not {self.dtype}"
        if self.reduces and self.op not in ("sum", "avg"):
            return f"a precision is for sum and avg, not {self.op}"
        return None

    @property
    def _rounds(self) -> bool:
        return self.reduces and self.op not in ("min", "max")

    @property
    def _is_integer(self) -> bool:
        return self.dtype.startswith(("bool", "int", "uint"))


def find_precision(name: str | None) -> Precision:
    if name not in (None, *Precision.__members__):
        raise ValueError(f"unknown precision {name!r}: choose from fp8, int8, bf16, exact")
    return Precision[name or "exact"]
