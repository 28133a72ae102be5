"""The names of the abstract sockets at which `plait status` finds the processes of a pool."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from plait.bootstrap.exit_stack import ForkSafeExitStack
from plait.bootstrap.macs import mac

# The number is the version of what is said there.
_PREFIX = "plait-status-2"
STATUS_SOCKET = (
    _PREFIX + r"/(?P<id>\w+)/(?P<rank>\d{1,6})/(?P<size>\d{1,6})(?P<starting>/starting-\w+)?"
)


def status_socket_name(key: bytes, rank: int, size: int) -> str:
    """Any user can read the name, so it shows nothing of the pool's key."""
    return f"{_PREFIX}/{mac(key, b'plait status').hex()[:16]}/{rank}/{size}"


@contextmanager
def starting(name: str, rank: int, size: int) -> Iterator[None]:
    """Shows that this rank is in start-up. Nobody answers here: the name says it all."""
    job = [os.environ.get(each, "") for each in ("MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID")]
    key = mac(b"", b"plait starting", ascii([name, *job]).encode())
    with ForkSafeExitStack() as stack:
        with suppress(OSError):  # A job is worth more than its status.
            sign = stack.enter_context(socket.socket(socket.AF_UNIX))
            sign.bind(f"\0{status_socket_name(key, rank, size)}/starting-{os.urandom(4).hex()}")
            sign.listen(socket.SOMAXCONN)
        yield
