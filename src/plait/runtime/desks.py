"""The names of the abstract sockets at which `plait status` finds ranks."""

from plait.runtime.sockets import mac

# The number is the version of what is said there.
_PREFIX = "plait-status-1"
DESK = rf"{_PREFIX}/(?P<id>[0-9a-f]+)/(?P<rank>\d{{1,6}})/(?P<size>\d{{1,6}})"


def desk_name(key: bytes, rank: int, size: int) -> str:
    """Any user can read the name, so it shows nothing of the communicator's key."""
    return f"{_PREFIX}/{mac(key, b'plait desk').hex()[:16]}/{rank}/{size}"
