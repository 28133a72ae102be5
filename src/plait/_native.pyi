from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

def fabric_offers(longest_message: int, /) -> list[FabricOffer]: ...
def begin_exit() -> None: ...
def dismiss_waiters() -> None: ...
def park_other_threads() -> None: ...
def fail_at_exit() -> None: ...
def hide_errors(hides: bool, /) -> bool: ...
def hides_errors() -> bool: ...
def final_status(status: int, /) -> int: ...
def fault_in(address: int, count: int, /) -> None: ...
def cma_is_faster() -> bool: ...
def read_memory(pid: int, address: int, count: int, /) -> bytes | None: ...
def read_overview(
    answer: bytes, ranks: int, /
) -> tuple[str, list[str], list[RankStatus]] | None: ...
def segment_bytes(ranks: int, buffer_bytes: int, inboxes: int, /) -> int: ...
def serve_xla(number: int, call: Prepared, result_bytes: int, gives_way: bool, /) -> None: ...
def xla_handler() -> object: ...

ROUTING_ERRORS: list[str]

class Prepared: ...

class GpuCall:
    name: str
    text: str  # As errors show the call.
    digest: int
    device: int
    async_op: bool
    # The arguments of `Planning.constraints`.
    need: tuple[str, int, int, bool, Any, bool, int, int]
    algorithm: Any
    op: str  # Empty if it has none.
    type: str
    element_bytes: int
    longest: int  # The bytes of the longest block.
    lengths: list[list[int]]  # Those of each side's blocks. Empty if all are alike.
    x: Any  # An array, a list of them, or None.
    out: Any
    result: Any
    convert: Any  # If not None, what makes the caller's kind of array of `result`.
    routing: Any  # None, or the two counts and the indices.
    # The address and bytes of the input and of the output, if both are contiguous tensors.
    spans: tuple[int, int, int, int] | None
    def issue(self, plan_digest: int, /) -> int: ...

class FabricOffer:
    provider: str
    device: str
    host: str
    speed: float

class Fabric:
    def __init__(
        self, offer: FabricOffer, rank: int, ranks: int, key: bytes, longest_message: int, /
    ) -> None: ...
    def name(self) -> bytes: ...
    def meet(self, peer: int, name: bytes, /) -> None: ...
    def greet(self, peer: int, /) -> None: ...
    def has_heard(self, peer: int, /) -> bool: ...
    def forget(self, peer: int, /) -> None: ...
    def close(self) -> None: ...

class RankStatus:
    pid: int
    host: str
    issued: int
    finished: int
    last: str
    failure: str
    waiting: str
    blockers: list[int]
    waited: float
    warned: float
    elsewhere: str
    unanswered: float
    left: bool

class Work:
    def done(self) -> bool: ...
    def wait(self, timeout: float | timedelta | None = None) -> Any: ...
    def _outlast(self, seconds: float, /) -> bool: ...
    def _then(self, convert: Callable[[Any], object], /) -> None: ...

class Communicator:
    _ignores_shapes: bool
    _interprets: bool
    def __init__(
        self,
        rank: int,
        endpoints: Sequence[object],
        key: bytes,
        listeners: list[int],
        fabric: Fabric | None,
        buffer_bytes: int,
        non_temporal_from: int,
        timeout: float,
        oversubscribed: bool,
        epoch: int,
        first_sequence: int,
        heartbeat_timeout: float,
        name: str,
        desk: str,
        trace: object,
        job_rank: int,
    ) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def all_reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        async_op: bool = False,
        algorithm: object = None,
        precision: str | None = None,
        _label: str | None = None,
        _alias: str | None = None,
    ) -> Any: ...
    def reduce(
        self,
        x: Any,
        root: int = 0,
        op: str = "sum",
        *,
        out: Any = None,
        async_op: bool = False,
        algorithm: object = None,
    ) -> Any: ...
    def broadcast(
        self,
        x: Any = None,
        root: int = 0,
        *,
        out: Any = None,
        async_op: bool = False,
        algorithm: object = None,
        _label: str | None = None,
    ) -> Any: ...
    def all_gather(
        self,
        x: Any,
        *,
        out: Any = None,
        counts: Any = None,
        async_op: bool = False,
        algorithm: object = None,
        precision: str | None = None,
        _label: str | None = None,
        _alias: str | None = None,
    ) -> Any: ...
    def gather(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        counts: Any = None,
        async_op: bool = False,
        algorithm: object = None,
        _label: str | None = None,
    ) -> Any: ...
    def reduce_scatter(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        counts: Any = None,
        async_op: bool = False,
        algorithm: object = None,
        precision: str | None = None,
        _alias: str | None = None,
    ) -> Any: ...
    def scatter(
        self,
        x: Any = None,
        root: int = 0,
        *,
        out: Any,
        counts: Any = None,
        async_op: bool = False,
        algorithm: object = None,
    ) -> Any: ...
    def all_to_all(
        self,
        x: Any,
        *,
        out: Any = None,
        send_counts: Any = None,
        recv_counts: Any = None,
        async_op: bool = False,
        algorithm: object = None,
        precision: str | None = None,
        _label: str | None = None,
    ) -> Any: ...
    def all_to_all_dynamic(
        self,
        x: Any,
        send_counts: Any,
        *,
        out: Any,
        recv_counts: Any,
        indices: Any = None,
        async_op: bool = False,
        algorithm: object = None,
        precision: str | None = None,
    ) -> Any: ...
    def all_to_all_combine(
        self,
        x: Any,
        send_counts: Any,
        *,
        out: Any,
        recv_counts: Any,
        indices: Any = None,
        async_op: bool = False,
        algorithm: object = None,
        precision: str | None = None,
    ) -> Any: ...
    def barrier(self, *, async_op: bool = False, algorithm: object = None) -> Any: ...
    def send(self, x: Any, dst: int, tag: int = 0, *, async_op: bool = False) -> Any: ...
    def recv(
        self, x: Any, src: int | None = None, tag: int | None = 0, *, async_op: bool = False
    ) -> Any: ...
    def sendrecv(
        self,
        x: Any,
        dst: int,
        out: Any,
        src: int | None = None,
        tag: int = 0,
        *,
        async_op: bool = False,
    ) -> Any: ...
    def _run_custom(
        self, algorithm: object, x: Any, *, out: Any, op: str, async_op: bool
    ) -> Any: ...
    def _prepare_all_to_all(self, x: Any, **options: Any) -> Prepared: ...
    def _watch(self, status: object, address: int, /) -> None: ...
    def _claim_warning(self) -> bool: ...
    def _empty(self, count: int, /) -> Any: ...
    def _set_timeout(self, seconds: float, /) -> None: ...
    def _abort(self, why: str, /) -> None: ...
    def _revoke(self) -> None: ...
    def _report_cause(self, ranks: list[int], detail: str, silent: bool, /) -> None: ...
    def _probe(self, everyone: bool, /) -> None: ...
    def _statuses(self) -> list[RankStatus]: ...
    def _post(self, note: bytes, /) -> None: ...
    def _listen(self) -> tuple[list[tuple[int, bytes]], dict[int, str], list[int]]: ...
    @property
    def _is_open(self) -> bool: ...
    @property
    def _has_pending(self) -> bool: ...
    @property
    def _is_pardoned(self) -> bool: ...
    def _pardon(self) -> None: ...
    def _forget_finished(self) -> None: ...
    def _watched_collectives(self) -> list[Work]: ...
    def _leave(self) -> list[Work]: ...
    def _linger(self) -> list[str]: ...
    def _audit(self) -> None: ...
    def _raise_if_failed(self) -> None: ...
    def _close(self) -> None: ...
    def _await_writers(self, array: object, /) -> None: ...
    def _refuse(self, name: str, /) -> None: ...
