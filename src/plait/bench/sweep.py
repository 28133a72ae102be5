"""What to measure: the options, and the cases that they stand for."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from plait import algorithms
from plait.bench.dtypes import DTYPES, find_dtype
from plait.bench.precisions import exemption, refusal
from plait.bench.subjects import SUBJECTS, SendRecv, Subject
from plait.compiler import compile, verify
from plait.language import Schedule
from plait.language.collectives import OPERATORS, operators_of
from plait.msccl.xml import name_or_schedule
from plait.planner.selection import check_fit
from plait.planner.spec import find_precision
from plait.settings import Settings


@dataclass(frozen=True)
class Case:
    """One row of the report. `size` is the bytes of the larger array, `count` a block's length.

    `precision` is the quantized one that the call must or may travel in.
    """

    size: int
    count: int
    dtype: np.dtype[Any]
    op: str | None
    root: int | None
    precision: str | None = None


@dataclass(frozen=True)
class Sweep:
    """`dtype`, `op` and `root` may each be "all". `checks` is how many calls of a case to check.

    `algorithm` is a built-in one's name or the path of a schedule file. `precision` is the calls'
    argument, and without it PLAIT_PRECISION applies.
    """

    collective: str
    min_bytes: int = 8
    max_bytes: int = 32 << 20
    factor: int = 2
    iterations: int = 20
    warmups: int = 5
    dtype: str = "float32"
    op: str = "sum"
    root: int | str = 0
    checks: int = 1
    algorithm: str | None = None
    shared: bool = False
    precision: str | None = None

    def __post_init__(self) -> None:
        if self.collective not in SUBJECTS:
            names = ", ".join(SUBJECTS)
            raise ValueError(f"unknown collective {self.collective!r}: choose from {names}")
        for what, value, least in (
            ("the first size", self.min_bytes, 0),
            ("the last size", self.max_bytes, self.min_bytes),
            ("the factor between sizes", self.factor, 2),
            ("the number of iterations", self.iterations, 1),
            ("the number of warm-up iterations", self.warmups, 0),
            ("the number of checks", self.checks, 0),
        ):
            if value < least:
                raise ValueError(f"{what} must be at least {least}, not {value}")
        if self.op not in (*OPERATORS, "all"):
            raise ValueError(f"unknown operator {self.op!r}: choose from {', '.join(OPERATORS)}")
        find_precision(self.precision)
        if self.algorithm is not None:
            if self.collective == SendRecv.name:
                raise ValueError("sendrecv has no algorithms to choose from")
            if isinstance(self.forced, str):
                algorithms.get(self.collective, self.algorithm)

    @cached_property
    def forced(self) -> str | Schedule | None:
        """What the calls get as `algorithm=`."""
        return None if self.algorithm is None else name_or_schedule(self.algorithm)

    @property
    def subject(self) -> Subject:
        return SUBJECTS[self.collective]

    def cases(self, ranks: int, settings: Settings | None = None) -> list[Case]:
        """Raises ValueError where the options don't suit each other or the job."""
        if ranks < 1:
            raise ValueError(f"a job needs at least one rank, not {ranks}")
        blocks = ranks if self.subject.block_per_rank else 1
        cases = []
        elements = self._with_precisions(self._elements(ranks), settings or Settings())
        for (dtype, op, precision), root in itertools.product(elements, self._roots(ranks)):
            if isinstance(self.forced, Schedule):
                check_fit(self.forced, self.collective, ranks, root or 0)
            unit = blocks * dtype.itemsize
            # A size too small for one element in each block would measure an empty call.
            counts = dict.fromkeys(size and max(size // unit, 1) for size in self._sizes())
            cases += [Case(count * unit, count, dtype, op, root, precision) for count in counts]
        return cases

    def _sizes(self) -> Iterator[int]:
        size = self.min_bytes
        while size <= self.max_bytes:
            yield size
            size = max(size * self.factor, 1)

    def _elements(self, ranks: int) -> list[tuple[np.dtype[Any], str | None]]:
        dtypes = [find_dtype(name) for name in (DTYPES if self.dtype == "all" else [self.dtype])]
        if not self.subject.reduces:
            return [(dtype, None) for dtype in dtypes]
        pairs = [(t, op) for t in dtypes for op in operators_of(t.name) if self.op in (op, "all")]
        if not pairs:
            names = ", ".join(operators_of(dtypes[0].name))
            raise ValueError(f"{dtypes[0]} has no operator {self.op}: choose from {names}")
        # The communicator refuses these, and one refusal would end a sweep over "all".
        means = [(dtype, op) for dtype, op in pairs if op == "avg" and dtype.kind in "iu"]
        if means and self._makes_partial_sums(ranks):
            if means == pairs:
                raise ValueError(
                    f"{self.algorithm} makes partial sums, so it cannot average integers"
                )
            return [pair for pair in pairs if pair not in means]
        return [*pairs]

    def _with_precisions(
        self, elements: list[tuple[np.dtype[Any], str | None]], settings: Settings
    ) -> list[tuple[np.dtype[Any], str | None, str | None]]:
        name = self.collective
        if self.precision in (None, "exact"):
            allowed = None if self.precision else (settings.precision or {}).get(name)
            return [
                (*pair, allowed.name if allowed and not exemption(name, *pair, settings) else None)
                for pair in elements
            ]
        # A sweep over "all" skips what the precision does not cover.
        if covered := [pair for pair in elements if not refusal(name, *pair, settings)]:
            return [(*pair, self.precision) for pair in covered]
        nearest = next((pair for pair in elements if pair[0] == np.float32), elements[0])
        raise ValueError(refusal(name, *nearest, settings))

    def _makes_partial_sums(self, ranks: int) -> bool:
        schedule = self.forced
        if isinstance(schedule, str):
            schedule = compile(algorithms.get(self.collective, schedule), ranks)
        return schedule is not None and not verify(schedule).rounds_once

    def _roots(self, ranks: int) -> list[int | None]:
        if not self.subject.contract.has_root:
            return [None]
        if self.root == "all":
            return list(range(ranks))
        if self.root not in range(ranks):
            raise ValueError(f"root {self.root} is not among ranks 0 to {ranks - 1}")
        return [int(self.root)]
