"""The descriptors that a start-up keeps open."""

import os
import socket
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

_held_sockets: WeakSet[socket.socket] = WeakSet()


class ForkSafeExitStack(ExitStack):
    """A child that another thread forks lets go of the sockets that were entered here, or its
    copies would hide this rank's death for as long as it lives."""

    def enter_context(self, thing: Any) -> Any:
        if isinstance(thing, socket.socket):
            _held_sockets.add(thing)
        return super().enter_context(thing)


def _close_inherited() -> None:
    for inherited in list(_held_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited)


def owned(descriptor: int, stack: ExitStack) -> int:
    stack.callback(os.close, descriptor)
    return descriptor
