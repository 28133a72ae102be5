"""Closes communicators when the process ends, so that what they still owe their peers is sent."""

import atexit
import os
import sys
from weakref import WeakSet

from plait import _native
from plait.errors import PlaitError

_open: WeakSet[_native.Communicator] = WeakSet()
_registered_in = 0  # A process id.


def close_at_exit(comm: _native.Communicator) -> None:
    global _registered_in
    _open.add(comm)
    if _registered_in != os.getpid():
        _registered_in = os.getpid()
        atexit.register(_close_all)
        # A child of multiprocessing runs its finalisers, but nothing from `atexit`.
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, _close_all, exitpriority=0)


def _close_all() -> None:
    # After an uncaught exception the peers are better off learning at once that this rank is gone.
    crashed = getattr(sys, "last_value", None) is not None
    for comm in list(_open):
        try:
            comm._close(not crashed)
        except PlaitError as error:
            print(f"plait: a call that was never waited for failed: {error}", file=sys.stderr)
