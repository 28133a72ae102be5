"""What DistributedDataParallel needs beyond a group's operations. Other backends see no change."""

import copy
import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from plait import PlaitError
from plait.integrations.torch import _compat
from plait.integrations.torch.names import NAME

# By thread: set once the futures that its last hook asked for have run their callbacks.
hook_callbacks: dict[int, list[threading.Event]] = {}

# PyTorch's hooks whose callbacks issue no collectives, by module and name.
_PLAIN_HOOKS = {
    (f"torch.distributed.algorithms.ddp_comm_hooks.{module}", f"{name}_hook")
    for module, name in [
        *(("default_hooks", name) for name in ("allreduce", "fp16_compress", "bf16_compress")),
        ("post_localSGD_hook", "post_localSGD"),
    ]
}

# The errors that futures failed with. These are copies, whose lack of a traceback keeps no tensors
# alive. All calls of a group fail alike, so a few are enough.
_failures: deque[PlaitError] = deque(maxlen=64)


class _Thread(threading.local):
    hook: Callable[..., Any] | None = None  # The communication hook that it is running.
    futures = 0  # How many unfinished ones of Plait's its hooks have asked for.


_this = _Thread()


@functools.cache
def watch_hooks() -> None:
    """Nothing but its registration tells a hook from other code in a backward pass."""
    _compat.wrap_hook_registration(_marking, _compressing_in_python)


def future_for_default_hook(wait: Callable[[], object], tensors: list[Any]) -> Any:
    """None unless DDP's hook in C++ is asking. Its future needs no thread to complete it: nobody
    looks before the end of the backward pass."""
    if not (_compat.is_accumulating_gradient() and _compat.is_called_by_backward()) or _this.hook:
        return None
    future = _compat.NativeFuture([])

    def complete() -> None:
        wait()  # An error ends the backward pass, so DDP does not wait either.
        future.set_result(tensors)

    _compat.after_backward(complete)
    return future


def note_future(
    wait: Callable[[], None], outlast: Callable[[], None], settled: threading.Event
) -> None:
    """For the future of a collective that is still in flight, or has failed.

    DDP's own wait for it is deaf to Ctrl-C, and knows no error but RuntimeError. So the backward
    pass gets a wait of Plait's just before that one.
    """
    if hook := _this.hook:
        _this.futures += 1
        if (getattr(hook, "__module__", ""), getattr(hook, "__name__", "")) not in _PLAIN_HOOKS:
            hook_callbacks.setdefault(threading.get_ident(), []).append(settled)
        _compat.after_backward(outlast)  # A hook in Python may handle a failure itself.
    elif _compat.is_called_by_backward():  # So by DDP's hook in C++.
        # In the first step of a static graph, DDP reduces all buckets at the end and waits at once.
        wait() if _compat.is_finishing_backward() else _compat.after_backward(wait)


def await_hook_callbacks() -> None:
    """A callback may issue collectives, as PowerSGD's do. They must precede the next bucket's on
    every rank, whether or not that rank had to wait for the future."""
    for settled in hook_callbacks.pop(threading.get_ident(), ()):
        settled.wait()


def note_failure(error: PlaitError) -> None:
    _failures.appendleft(copy.copy(error))


def with_own_errors(wait: Callable[..., Any]) -> Callable[..., Any]:
    """For what waits on futures, which pass on only the text of an error."""

    def waiting(*arguments: Any) -> Any:
        try:
            return wait(*arguments)
        except RuntimeError as quote:
            for error in _failures.copy():
                if f"{type(error).__name__}: {error}" in str(quote):
                    raise copy.copy(error) from None
            raise

    return waiting


def _marking(register: Callable[..., None]) -> Callable[..., None]:
    def registering(reducer: object, state: object, hook: Callable[..., Any]) -> None:
        def marked(*arguments: object) -> Any:
            outer, _this.hook = _this.hook, hook
            before = _this.futures
            try:
                future = hook(*arguments)
            finally:
                _this.hook = outer
            if _this.futures != before and isinstance(future, _compat.NativeFuture):
                _compat.after_backward(with_own_errors(future.wait))
            return future

        register(reducer, state, marked)

    return registering


def _compressing_in_python(register: Callable[..., None]) -> Callable[..., None]:
    """The hook in C++ cannot read a future that was completed from Python."""

    @functools.wraps(register)
    def registering(model: Any, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        backends = _compat.backends_of(group := model.process_group)
        here = [each for device, each in backends.items() if device.type == model.device_type]
        if comm_hook_type.name == "FP16_COMPRESS" and any(each.name() == NAME for each in here):
            model.register_comm_hook(group, fp16_compress_hook)
        else:
            register(model, comm_hook_type)

    return registering
