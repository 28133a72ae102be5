"""The private names of PyTorch and Ray that start-up needs, once a program has started either."""

import sys
from importlib import import_module
from typing import Any


def torch_default_store() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()


def ray_actor_groups(job_id: str) -> list[str] | None:
    """The placement group of each of a job's live actors, or "". None if this Ray cannot say.

    Ray's public listing needs its dashboard, which a cluster may not have.
    """
    job = sys.modules["ray"].JobID.from_hex(job_id)
    try:
        table = import_module("ray._private.state").state._connect_and_get_accessor()
        record = import_module("ray.core.generated.gcs_pb2").ActorTableData
        actors = [record.FromString(each) for each in table.get_actor_table(job, None)]
    except (ImportError, AttributeError, TypeError):
        return None
    groups = (each.placement_group_id.hex() for each in actors if each.state != record.DEAD)
    return [group if group.strip("f") else "" for group in groups]  # All ones is nil.


class RayTable:
    """One namespace of Ray's table of keys and values."""

    def __init__(self, namespace: str) -> None:
        self._table = import_module("ray.experimental.internal_kv")
        self._namespace = namespace

    def put(self, key: str, value: bytes) -> None:
        self._table._internal_kv_put(key, value, namespace=self._namespace)

    def get(self, key: str) -> Any:
        return self._table._internal_kv_get(key, namespace=self._namespace)

    def delete(self, key: str) -> None:
        self._table._internal_kv_del(key, namespace=self._namespace)

    def has(self, key: str) -> bool:
        return bool(self._table._internal_kv_exists(key, namespace=self._namespace))
