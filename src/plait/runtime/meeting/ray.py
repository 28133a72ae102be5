"""Ray's table of keys and values as a store. Ray is used only if the program has started it."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

_NAMESPACE = "plait"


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


class RayStore:
    """For the ranks of one job that give one name, or else have one placement group or none."""

    def __init__(self, name: str | None, size: int) -> None:
        found = context()
        self._table = import_module("ray.experimental.internal_kv")
        group = found.get_placement_group_id() if name is None else repr(name)
        self._prefix = f"{found.get_job_id()}/{group}/{size}/"
        self._present: set[str] = set()
        self.host = found.gcs_address.rpartition(":")[0].strip("[]")

    def set(self, key: str, value: bytes) -> None:
        self._table._internal_kv_put(self._prefix + key, value, namespace=_NAMESPACE)

    def get(self, key: str) -> Any:
        return self._table._internal_kv_get(self._prefix + key, namespace=_NAMESPACE)

    def check(self, keys: list[str]) -> bool:
        for key in keys:
            if key not in self._present:
                if not self._table._internal_kv_exists(self._prefix + key, namespace=_NAMESPACE):
                    return False
                self._present.add(key)
        return True
