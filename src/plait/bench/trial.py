"""One case on one rank: its arrays, its call, and the check of what the call leaves."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from plait.bench.lossy import Normal
from plait.bench.sweep import Case, Sweep
from plait.bench.values import Values
from plait.language import INPUT, OUTPUT
from plait.planner.quantization import QUANTIZABLE

if TYPE_CHECKING:
    from plait.runtime.communicator import Communicator

Memory = tuple[NDArray[np.uint8], NDArray[np.uint8]]


class Trial:
    """Lays the input and the output over `memory`, as the collective's contract describes them."""

    def __init__(
        self, comm: "Communicator", sweep: Sweep, case: Case, memory: Memory, in_place: bool
    ) -> None:
        self._case = case
        self._rank = comm.rank
        self._contract = sweep.subject.contract(comm.size, case.root or 0)
        self._overlay = self._contract.overlay(comm.rank) if in_place else None
        first, second = (array[: case.size].view(case.dtype) for array in memory)
        # The smaller array of an in-place call lies where its block is in the larger.
        output_start, input_start = self._overlay or (0, 0)
        self._input = self._lay(first, input_start, len(self._contract.blocks(comm.rank, INPUT)))
        self._output = self._lay(
            first if in_place else second,
            output_start,
            len(self._contract.blocks(comm.rank, OUTPUT)),
        )
        self.call = self._bind(comm, sweep)

    def prepare(self, values: Values) -> None:
        """Write the input, and make every other element of the output wrong."""
        for block, ranks, start in self._output_blocks():
            values.poison(block, ranks, start)
        for block, start in self._input_blocks():
            values.fill(block, self._rank, start)

    def count_wrong(self, values: Values) -> int:
        """The wrong elements of the output, and those of a separate input that have changed."""
        wrong = sum(values.count_wrong(*place) for place in self._output_blocks())
        if self._overlay is None:
            for block, start in self._input_blocks():
                wrong += values.count_changed(block, self._rank, start)
        return wrong

    def squares(self, values: Normal) -> list[tuple[float, float]]:
        """For each block of the output, the sums of its squared errors and exact values."""
        return [values.squares(*place) for place in self._output_blocks()]

    def _lay(self, array: NDArray[Any], start: int, blocks: int) -> NDArray[Any] | None:
        count = self._case.count
        return array[start * count : (start + blocks) * count] if blocks else None

    def _input_blocks(self) -> Iterator[tuple[NDArray[Any], int]]:
        if self._input is not None:
            numbers = self._contract.input_blocks(self._rank)
            for number, block in zip(numbers, np.split(self._input, len(numbers)), strict=True):
                yield block, number * self._case.count

    def _output_blocks(self) -> Iterator[tuple[NDArray[Any], list[int], int]]:
        if self._output is not None:
            numbers = self._contract.output_blocks(self._rank)
            for number, block in zip(numbers, np.split(self._output, len(numbers)), strict=True):
                yield block, list(self._contract.contributors(number)), number * self._case.count

    def _bind(self, comm: "Communicator", sweep: Sweep) -> Callable[[], object]:
        """The call, spelled out: `partial` or `**options` would add 0.1 us to one of 0.2 us."""
        method, algorithm = getattr(comm, sweep.collective), sweep.forced
        x, out, op, root = self._input, self._output, self._case.op, self._case.root
        if (precision := sweep.precision) and sweep.collective in QUANTIZABLE:
            if sweep.collective == "all_reduce" and self._overlay:
                out = None
            if op:
                return lambda: method(x, op, out=out, algorithm=algorithm, precision=precision)
            return lambda: method(x, out=out, algorithm=algorithm, precision=precision)
        match sweep.collective:
            case "all_reduce" if self._overlay:
                return lambda: method(x, op, algorithm=algorithm)
            case "all_reduce" | "reduce_scatter":
                return lambda: method(x, op, out=out, algorithm=algorithm)
            case "reduce":
                return lambda: method(x, root, op, out=out, algorithm=algorithm)
            case "broadcast":
                return lambda: method(out, root, algorithm=algorithm)
            case "gather" | "scatter":
                return lambda: method(x, root, out=out, algorithm=algorithm)
            case "sendrecv":
                after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
                return lambda: method(x, after, out, before)
            case _:
                return lambda: method(x, out=out, algorithm=algorithm)
