"""Ray's table of keys and values as a store. Ray is used only if the program has started it."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from plait.bootstrap import schema
from plait.bootstrap.exchange import Rendezvous
from plait.bootstrap.launchers import _compat
from plait.errors import MismatchError

_NAMESPACE = "plait"
_REMEDY = 'Give each group a name, as in plait.init(rank=rank, size=size, store="weights")'


def context() -> Any:
    ray = sys.modules.get("ray")
    return ray.get_runtime_context() if ray and ray.is_initialized() else None


def in_worker() -> bool:
    """Such a process has the variables of whatever started Ray, which do not describe it."""
    return bool((found := context()) and found.worker.mode == sys.modules["ray"].WORKER_MODE)


def train_place() -> tuple[int, int] | None:
    """Rank and size, in a worker of Ray Train."""
    if (train := sys.modules.get("ray.train")) and in_worker():
        with suppress(RuntimeError):  # It is some other worker.
            found = train.get_context()
            if (size := found.get_world_size()) is not None:
                return found.get_world_rank(), size
    return None


def token() -> str:
    """The cluster's, if it has one. These are the places where Ray itself looks."""
    with suppress(OSError, ValueError, RuntimeError):
        file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
        return (os.environ.get("RAY_AUTH_TOKEN") or file.read_text()).strip()
    return ""


def refuse_if_ambiguous(rendezvous: Rendezvous, rank: int, size: int) -> None:
    """For ranks that have met without a name, and so may each belong to a different group.

    They are taken for one group unless there are enough actors beside them to make a second.
    Classes tell nothing, since a group may have any mixture of them.
    """
    actors = rendezvous.exchange(context().get_actor_id())
    schema.check(actors, schema.optional(schema.is_text))
    count = rendezvous.exchange(None if rank else _count_actors())[0]
    if count is None:
        raise MismatchError(f"this version of Ray does not list its actors. {_REMEDY}", range(size))
    if not schema.whole(0, 1 << 32)(count):
        raise schema.malformed(0)
    if count + actors.count(None) >= 2 * size:  # A rank that is no actor is the driver.
        raise MismatchError(
            f"Ray has {count} actors where these {size} ranks are, so ranks of different groups "
            f"may have been mixed up. {_REMEDY}",
            range(size),
        )


def _count_actors() -> int | None:
    """The job's live actors in this process's placement group, or like it in none."""
    groups = _compat.ray_actor_groups(context().get_job_id())
    return None if groups is None else groups.count(context().get_placement_group_id() or "")


class RayStore:
    """For the ranks of one job that give one name, or else have one placement group or none."""

    def __init__(self, name: str | None, size: int) -> None:
        found = context()
        if name is None and in_worker() and not found.get_actor_id():
            raise ValueError(f"Ray's tasks cannot tell their group from another. {_REMEDY}")
        self._table = _compat.RayTable(_NAMESPACE)
        group = found.get_placement_group_id() if name is None else repr(name)
        self._prefix = f"{found.get_job_id()}/{group}/{size}/"
        self._present: set[str] = set()
        self.host = found.gcs_address.rpartition(":")[0].strip("[]")

    def set(self, key: str, value: bytes) -> None:
        self._table.put(self._prefix + key, value)

    def get(self, key: str) -> Any:
        return self._table.get(self._prefix + key)

    def delete_key(self, key: str) -> None:
        self._table.delete(self._prefix + key)
        self._present.discard(key)

    def check(self, keys: list[str]) -> bool:
        for key in keys:
            if key not in self._present:
                if not self._table.has(self._prefix + key):
                    return False
                self._present.add(key)
        return True
