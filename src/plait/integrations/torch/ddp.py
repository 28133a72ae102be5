"""What DistributedDataParallel needs of a future that it, or its communication hook, asks for."""

import threading
from collections.abc import Callable
from types import FrameType

from plait.integrations.torch import _compat

# By thread: set once the futures that its last hook asked for have run their callbacks.
hook_callbacks: dict[int, list[threading.Event]] = {}

_PYTORCHS_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks."

# Those of them whose callbacks issue no collectives.
_PLAIN_HOOKS = {f"{name}_hook" for name in ("allreduce", "fp16_compress", "bf16_compress")} | {
    "post_localSGD_hook"
}


def note_future(
    wait: Callable[[], None], outlast: Callable[[], None], settled: threading.Event
) -> None:
    """For the future of a collective that is still in flight, or has failed.

    DDP's own wait for it is deaf to Ctrl-C, and knows no error but RuntimeError. So the backward
    pass gets a wait of Plait's just before that one.
    """
    frames = _compat.frames_under_ddp()
    if frames is None or (frames and not any(map(_is_hook, frames))):
        return
    if frames:
        is_pytorchs = frames[0].f_globals.get("__name__", "").startswith(_PYTORCHS_HOOKS)
        if not (is_pytorchs and frames[0].f_code.co_name in _PLAIN_HOOKS):
            hook_callbacks.setdefault(threading.get_ident(), []).append(settled)
        if not is_pytorchs:  # The program's hook may handle a failure itself.
            return _compat.after_backward(outlast)
    if _compat.is_finishing_backward():  # As in a static graph's first step, which waits next.
        return wait()
    _compat.after_backward(wait)


def await_hook_callbacks() -> None:
    """A callback may issue collectives, as PowerSGD's do. They must precede the next bucket's on
    every rank, whether or not that rank had to wait for the future."""
    for settled in hook_callbacks.pop(threading.get_ident(), ()):
        settled.wait()


def _is_hook(frame: FrameType) -> bool:
    """DDP insists on this name for a hook's parameter."""
    code = frame.f_code
    return "bucket" in code.co_varnames[: code.co_argcount]
