"""What DistributedDataParallel needs beyond a group's operations. Other backends see no change."""

import functools
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch.distributed as dist

from plait.integrations.torch import _compat
from plait.integrations.torch.names import NAME
from plait.integrations.torch.quotes import unquoting
from plait.integrations.torch.untraced import untraced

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


class _Thread(threading.local):
    hook: Callable[..., Any] | None = None  # The communication hook that it is running.
    futures = 0  # How many of Plait's its hooks have asked for.


_this = _Thread()


def install() -> None:
    _compat.wrap("ddp_register_hook", _mark_hooks)
    _compat.wrap("ddp_keep_work", _pass_work_from_cpp)
    _compat.wrap("ddp_first_static_reduction", _with_own_errors)
    _compat.wrap("ddp_register_builtin_hook", _compress_in_python)


def note_future(
    caller: FrameType | None,
    wait: Callable[[], None],
    outlast: Callable[[], None],
    settled: threading.Event,
) -> None:
    """For the future of a collective, which DDP may be the one to ask for."""
    if hook := _this.hook:
        _this.futures += 1
        if (getattr(hook, "__module__", ""), getattr(hook, "__name__", "")) not in _PLAIN_HOOKS:
            hook_callbacks.setdefault(threading.get_ident(), []).append(settled)
        wait = outlast  # A hook in Python may handle a failure itself.
    elif caller and not _compat.starts_backward(caller):
        # Only DDP's hook in C++ has no frame between the backward pass and here. On the thread
        # that autograd keeps for a GPU, it has no frame above it at all.
        return
    _before_ddp_waits(wait)


def _before_ddp_waits(wait: Callable[[], None]) -> None:
    """Its own wait is deaf to Ctrl-C, and knows no error but RuntimeError."""
    _compat.after_backward(wait)


def await_hook_callbacks() -> None:
    """A callback may issue collectives, as PowerSGD's do. They must precede the next bucket's on
    every rank, whether or not that rank had to wait for the future."""
    for settled in hook_callbacks.pop(threading.get_ident(), ()):
        settled.wait()


def _mark_hooks(register: Callable[..., None]) -> Callable[..., None]:
    def registering(reducer: object, state: object, hook: Callable[..., Any]) -> None:
        def marked(*arguments: object) -> Any:
            outer, _this.hook = _this.hook, hook
            before = _this.futures
            try:
                future = hook(*arguments)
            finally:
                _this.hook = outer
            if _this.futures != before and isinstance(future, _compat.NativeFuture):
                _before_ddp_waits(functools.partial(unquoting, future.wait))
            return future

        register(reducer, state, marked)

    return registering


def _pass_work_from_cpp(keep: Callable[..., None]) -> Callable[..., None]:
    """With uneven inputs, DDP keeps only the C++ half of a work, whose own `wait` never returns."""

    @untraced
    def passing(reducer: object, work: dist.Work, *rest: Any) -> None:
        ours = type(work).__module__.startswith("plait.")
        keep(reducer, _compat.work_from_future(work.get_future()) if ours else work, *rest)

    return passing


def _with_own_errors(reduce: Callable[..., None]) -> Callable[..., None]:
    """In the first step of a static graph, this one call reduces all buckets and waits for them."""
    return lambda reducer: unquoting(reduce, reducer)


def _compress_in_python(register: Callable[..., None]) -> Callable[..., None]:
    """The hook in C++ cannot read a future that was completed from Python."""

    @functools.wraps(register)
    def registering(model: Any, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        if model.process_group.name() == NAME and comm_hook_type.name == "FP16_COMPRESS":
            model.register_comm_hook(model.process_group, fp16_compress_hook)
        else:
            register(model, comm_hook_type)

    return registering
