"""Whether this process is in a container, and in which. Only reports use this: transports are
chosen by what a handshake proves."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from plait.topology import sysfs

_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO in the kernel.

# In order: Kubernetes runs on the others, and Apptainer leaves Singularity's marks too.
_MARKS = (
    ("kubernetes", "KUBERNETES_SERVICE_HOST", "var/run/secrets/kubernetes.io"),
    ("apptainer", "APPTAINER_CONTAINER", None),
    ("singularity", "SINGULARITY_CONTAINER", ".singularity.d"),
    ("podman", None, "run/.containerenv"),
    ("docker", None, ".dockerenv"),
)


class Container(NamedTuple):
    kind: str
    identity: str  # On one machine, the same for the processes of one container.


def namespaces(root: Path = Path("/")) -> dict[str, int]:
    """The number of each kind of namespace that this process is in."""
    found = {}
    for kind in ("mnt", "pid", "ipc", "uts", "net", "user"):
        with suppress(OSError, ValueError):
            link = os.readlink(root / "proc/self/ns" / kind)
            found[kind] = int(link.removeprefix(f"{kind}:[").removesuffix("]"))
    return found


def find(root: Path = Path("/"), environment: Mapping[str, str] = os.environ) -> Container | None:
    own = namespaces(root)
    kind = _runtime(root, environment)
    if kind is None and own.get("pid", _FIRST_PID_NAMESPACE) == _FIRST_PID_NAMESPACE:
        return None
    # Runtimes name a container's control group, or the files that they mount in it, after its id.
    files = sysfs.read(root / "proc/self/cgroup"), sysfs.read(root / "proc/self/mountinfo")
    named = re.search(r"([0-9a-f]{64})", files[0]) or re.search(
        r"containers/([0-9a-f]{64})/", files[1]
    )
    # Every container has a mount namespace of its own, even one that shares all the others.
    identity = f"{named[1][:12]} " if named else ""
    return Container(kind or "namespaces", f"{identity}mnt:{own.get('mnt', '?')}")


def _runtime(root: Path, environment: Mapping[str, str]) -> str | None:
    for kind, variable, file in _MARKS:
        if (variable and environment.get(variable)) or (file and os.path.exists(root / file)):
            return kind
    return environment.get("container") or None  # Set by LXC and systemd-nspawn.
