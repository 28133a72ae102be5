from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

from plait.bootstrap.transports.handshake import Connections
from plait.runtime.callbacks import Callbacks
from plait.runtime.config import Config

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
def read_listing(answer: bytes, /) -> list[tuple[int, int, int, int, list[int], list[int]]]: ...
def segment_bytes(processes: int, buffer_bytes: int, fifos: int, /) -> int: ...
def first_control_peers(rank: int, size: int, /) -> list[int]: ...
def open_pool(rank: int, made: Connections, status_socket: str, /) -> Reservation: ...

ROUTING_ERRORS: list[str]

class Prepared: ...

class Pool:
    is_open: bool
    is_suspect: bool  # A connection may have been lost.
    def reserve(self) -> Reservation | None: ...  # None once the pool has closed.

class Reservation:
    pool: Pool
    context: tuple[int, int]
    def cancel(self) -> None: ...

class GpuCall:
    name: str
    text: str  # As errors show the call.
    digest: int
    device: int
    async_op: bool
    collective: str  # The built-in one that it comes to, or "custom".
    root: int
    plan_key: tuple[str, int, int, bool, Any, bool, int, int]  # The fields of `PlanKey`.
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
    def open_bulk(self, offer: FabricOffer, min_payload: int, max_registered: int, /) -> None: ...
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

class Communicator:
    def __init__(self, config: Config, callbacks: Callbacks, /) -> None: ...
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
    def abort(self) -> None: ...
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

# The rest is for Plait's own use of a communicator. Each class keeps its communicator alive.

class ControlPlane:
    """Ranks' statuses, the causes of failures, and the messages of `shrink`."""

    def __init__(self, comm: Communicator, /) -> None: ...
    def probe(self, everyone: bool, /) -> None: ...
    def statuses(self) -> list[RankStatus]: ...
    def report_cause(self, ranks: list[int], detail: str, silent: bool, /) -> None: ...
    def revoke(self) -> None: ...
    def post(self, message: bytes, /) -> None: ...
    # The messages with their senders, how departed ranks' sockets ended, and the silent ranks.
    def listen(self) -> tuple[list[tuple[int, bytes]], dict[int, str], list[int]]: ...

class Closing:
    """The steps of closing. native/bindings/communicator.h says what each does."""

    def __init__(self, comm: Communicator, /) -> None: ...
    @property
    def is_open(self) -> bool: ...
    @property
    def has_pending(self) -> bool: ...
    @property
    def is_pardoned(self) -> bool: ...
    def pardon(self) -> None: ...
    def forget_finished(self) -> None: ...
    def watched_collectives(self) -> list[Work]: ...
    def leave(self) -> list[Work]: ...
    def linger(self) -> list[str]: ...
    def audit(self) -> None: ...
    def close(self) -> None: ...

# For the calls that Python makes or finishes.

def refuse(comm: Communicator, name: str, /) -> None: ...  # Uses up a collective's number.
def count_collectives(comm: Communicator, /) -> int: ...  # Those issued, refused ones too.
def abort(comm: Communicator, why: str, /) -> None: ...
def raise_if_failed(comm: Communicator, /) -> None: ...
def raise_timeout(
    comm: Communicator, call: str, seconds: float, ranks: list[int], /
) -> NoReturn: ...
def warn_if_due(comm: Communicator, /) -> None: ...
def await_writers(comm: Communicator, array: object, /) -> None: ...
def set_timeout(comm: Communicator, seconds: float, /) -> None: ...
def ignore_shapes(comm: Communicator, /) -> None: ...  # Ranks need only agree on lengths.
def allocate_shared(comm: Communicator, count: int, /) -> Any: ...
def watch_kernels(comm: Communicator, status: object, address: int, /) -> None: ...
def run_custom(comm: Communicator, schedule: object, x: Any, /, **options: Any) -> Any: ...
def outlast(work: Work, seconds: float, /) -> bool: ...  # Whether it has ended by then.
def convert_result(work: Work, convert: Callable[[Any], object], /) -> None: ...

# For XLA's custom calls.

def prepare_all_reduce(comm: Communicator, x: Any, /, **options: Any) -> Prepared: ...
def prepare_all_gather(comm: Communicator, x: Any, /, **options: Any) -> Prepared: ...
def prepare_reduce_scatter(comm: Communicator, x: Any, /, **options: Any) -> Prepared: ...
def prepare_all_to_all(comm: Communicator, x: Any, /, **options: Any) -> Prepared: ...
def take_interruption(comm: Communicator, /) -> BaseException | None: ...
def serve_xla(number: int, call: Prepared, result_bytes: int, gives_way: bool, /) -> None: ...
def xla_handler() -> object: ...
