"""What the processes above this one, its launcher among them, reveal in /proc."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

_SELF = Path("/proc/self")


def shares_launchers_network(variable: str) -> bool:
    """If not, this rank has been put in a container, and its peers may each be in another.

    The launcher is the nearest ancestor that was not itself started with `variable`.
    """
    try:
        for process in _ancestors():
            if f"\0{variable}=".encode() not in b"\0" + (process / "environ").read_bytes():
                return os.readlink(process / "ns/net") == os.readlink(_SELF / "ns/net")
    except OSError:  # Another user's, such as Slurm's daemon, so not in this rank's container.
        return True
    return False


def inherited_through(*variables: str) -> int:
    """How many processes, from this one up, were started with its values of these variables.

    Zero means that the program has set them. The fewer, the nearer is the launcher that has.
    """
    entries = {
        os.fsencode(f"{name}={os.environ[name]}") for name in variables if name in os.environ
    }
    depth = 0
    with suppress(OSError):  # Another user's process, such as Slurm's daemon.
        for process in chain([_SELF], _ancestors()):
            if not entries <= set((process / "environ").read_bytes().split(b"\0")):
                break
            depth += 1
    return depth


def libraries(*prefixes: str, above: bool = False) -> Iterator[str]:
    """Paths of the libraries so named that this process has loaded, or those `above` it."""
    with suppress(OSError):
        for process in _ancestors() if above else [_SELF]:
            lines = (process / "maps").read_text(errors="replace").splitlines()
            paths = dict.fromkeys(line.split(maxsplit=5)[-1] for line in lines)
            yield from (path for path in paths if os.path.basename(path).startswith(prefixes))


def _ancestors() -> Iterator[Path]:
    process = _SELF
    while parent := int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]):
        yield (process := Path(f"/proc/{parent}"))
