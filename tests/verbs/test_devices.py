"""Ranks on different devices."""

import subprocess
from contextlib import contextmanager

import numpy as np

import plait
from plait.bootstrap.transports import fabric
from plait.runtime.survey import as_text, survey
from plait.topology import discovery
from tests.multiprocess.transports.test_fabric import routes
from tests.support.patching import patch
from tests.verbs import devices


def surveyed(comm):
    assert comm.all_reduce(np.ones(100_000)).min() == comm.size
    return survey(comm)


def test_ranks_spread_over_devices_that_are_equally_near():
    report = devices.run(3, surveyed)[0]
    assert [rank["rdma_device"] for rank in report["ranks"]] == ["rxe0", "rxe1", "rxe0"]
    assert "RDMA device   rxe1, used by rank 1\n" in as_text(report)


def test_a_named_interface_decides():
    before = devices.packets_received()
    report = devices.run(2, surveyed, env=devices.VERBS | {"PLAIT_INTERFACE": "roce1"})[0]
    assert [rank["rdma_device"] for rank in report["ranks"]] == ["rxe1", "rxe1"]
    assert devices.packets_received()[0] == before[0]


@contextmanager
def devices_apart():
    rule = ["preference", "1", "from", "192.0.2.1", "to", "192.0.2.2", "prohibit"]
    subprocess.run(["ip", "rule", "add", *rule], check=True, timeout=60)
    try:
        yield
    finally:
        subprocess.run(["ip", "rule", "delete", *rule], check=True, timeout=60)


def on_two_machines(rank):
    patch(discovery, "machine_id", lambda: str(rank // 2))
    patch(fabric, "_HELLO_SECONDS", 20)
    return [name for name, _ in routes(plait.init())]


def test_with_no_setting_only_pairs_whose_devices_cannot_meet_fall_back():
    with devices_apart():
        found = devices.run(
            4, on_two_machines, init=False, env=lambda r: {"PLAIT_HOST_ID": str(r // 2)}
        )
    assert [found[0][2:], found[1][2:]] == [["fabric", "tcp"], ["tcp", "fabric"]]
