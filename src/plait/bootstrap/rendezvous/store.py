"""A store of keys and values, used so that it cannot hold up a rank."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

from plait.bootstrap import schema
from plait.bootstrap.deadline import TICK, Deadline
from plait.errors import PlaitError

Result = TypeVar("Result")

_FIRST_PAUSE = 0.0002


class Store(Protocol):
    def set(self, key: str, value: Any, /) -> object: ...
    def get(self, key: str, /) -> Any: ...


# By store and rank. Holding on to the store keeps its id from being reused.
_uses: dict[tuple[int, int], tuple[object, int]] = {}


class _DismissedError(Exception):
    pass


class StoreTask(Generic[Result]):
    """Work on a store, in a thread of its own.

    Any call may block where neither a deadline nor Ctrl-C reaches it: `get` for a key that is never
    set, and all of them while the store's server is stopped. Such a call is left behind.
    """

    def __init__(
        self, store: Store | None, rank: int, work: Callable[["StoreTask[Any]"], Result]
    ) -> None:
        self._store = store
        self._rank = rank
        self._dismissed = threading.Event()
        self._pause = _FIRST_PAUSE
        self._outcome: list[Result] = []
        self._error: Exception | None = None
        self._thread = threading.Thread(None, self._run, "plait-store", [work], daemon=True)
        self._thread.start()

    def result(self, deadline: Deadline, detail: str) -> Result:
        """For a rank that waits for rank 0."""
        try:
            while not self.ends_within(TICK):
                deadline.attend([0], detail)
        finally:
            self.dismiss(TICK)
        self.check()
        return self._outcome[0]

    def ends_within(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def check(self) -> None:
        if self._error:
            raise self._error

    def dismiss(self, seconds: float) -> None:
        """No further call begins. One that has begun gets `seconds` to end."""
        self._dismissed.set()
        self._thread.join(seconds)

    # The rest is for the work itself.

    def set(self, key: str, value: object) -> None:
        self._call("set", f"plait/{key}", json.dumps(value).encode())
        self._pause = _FIRST_PAUSE  # An answer is likely soon.

    def can_check(self) -> bool:
        return self._attempt("check", ["plait/"]) is not None

    def count_use(self) -> int:
        """This rank's start-ups through the store so far, this one included."""
        if (count := self._attempt("add", f"plait/uses/{self._rank}", 1)) is None:
            count = _uses.get((id(self._store), self._rank), (None, 0))[1] + 1
            _uses[id(self._store), self._rank] = (self._store, count)
        return int(count)

    def has(self, key: str) -> bool:
        return bool(self._call("check", [f"plait/{key}"]))

    def get(self, key: str, author: int) -> Any:
        while (text := self._call("get", f"plait/{key}")) is None:
            self.rest()
        if isinstance(text, bytes | bytearray | str) and len(text) <= schema.LONGEST_VALUE:
            with suppress(ValueError, RecursionError):
                return json.loads(text)
        raise schema.malformed(author)

    def delete(self, key: str) -> None:
        self._attempt("delete_key", f"plait/{key}")

    def rest(self) -> None:
        if self._dismissed.wait(self._pause):
            raise _DismissedError
        self._pause = min(self._pause * 1.3, 0.05)

    def _attempt(self, method: str, *arguments: object) -> Any:
        """None if the store lacks the method. A subclass of PyTorch's says so only when called."""
        if getattr(self._store, method, None) is None:
            return None
        try:
            return self._call(method, *arguments)
        except PlaitError as error:
            said = str(error.__cause__).lower()
            is_absent = "pure virtual" in said or "not implemented" in said
            if is_absent or isinstance(error.__cause__, NotImplementedError):
                return None
            raise

    def _call(self, method: str, *arguments: object) -> Any:
        if self._dismissed.is_set():
            raise _DismissedError
        try:
            return getattr(self._store, method)(*arguments)
        except Exception as error:
            if method == "get" and isinstance(error, KeyError):  # A store that does not block.
                return None
            raise failure(self._rank, error) from error

    def _run(self, work: Callable[["StoreTask[Any]"], Result]) -> None:
        try:
            self._outcome.append(work(self))
        except _DismissedError:
            pass
        except Exception as error:
            self._error = error


def failure(rank: int, error: Exception) -> PlaitError:
    cause = f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": ")
    return PlaitError(
        f"rank {rank} cannot use the store: {cause}. If the store's server is part of a rank, as "
        "PyTorch's is of rank 0, then that rank may have left"
    )


def host_of(store: object) -> str:
    while inner := getattr(store, "underlying_store", None):
        store = inner
    return str(getattr(store, "host", None) or "")
