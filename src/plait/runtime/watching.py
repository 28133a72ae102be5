"""Notices a tensor that gets other memory in flight, where the native `Work` does not hold it."""

from datetime import timedelta
from typing import Any

from plait.errors import PlaitError


class Watched:
    """A call's handle, whose `wait` raises if one of `tensors` has missed the result."""

    def __init__(self, handle: Any, tensors: list[Any], name: str, rank: int) -> None:
        self._handle, self._name, self._rank = handle, name, rank
        self._addresses = [(x, x.data_ptr()) for x in tensors if x.numel()]
        self._has_moved = False

    @property
    def stream(self) -> Any:
        return getattr(self._handle, "stream", None)

    def done(self) -> bool:
        if is_done := bool(self._handle.done()):
            self._stop_watching()
        return is_done

    def wait(self, timeout: float | timedelta | None = None) -> Any:
        result = self._handle.wait(timeout)
        self._stop_watching()
        if self._has_moved:
            raise PlaitError(
                f"{self._name} on rank {self._rank} wrote its result to memory that the tensor no "
                "longer has: it was given other storage while the call was in flight. Wait before "
                "set_, resize_ or assigning .data"
            )
        return result

    def _stop_watching(self) -> None:
        """From here on the tensors are the caller's again."""
        if any(x.data_ptr() != address for x, address in self._addresses):
            self._has_moved = True
        self._addresses = []
