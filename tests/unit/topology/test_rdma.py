"""The choice of an RDMA device, on made-up machines."""

from types import SimpleNamespace

import pytest

from plait.topology import rdma

TWO_SOCKETS = ["10 21", "21 10"]
FOUR_NODES = ["10 12 32 32", "12 10 32 32", "32 32 10 12", "32 32 12 10"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a /sys. Node n has cores 4n to 4n+3, and a device has a node and its PCIe bridges."""
    monkeypatch.setattr(rdma, "SYSFS", tmp_path)

    def make(distances, **devices):
        for node, row in enumerate(distances):
            folder = tmp_path / f"devices/system/node/node{node}"
            folder.mkdir(parents=True)
            (folder / "cpulist").write_text(f"{4 * node}-{4 * node + 3}\n")
            (folder / "distance").write_text(row + "\n")
        for bus, (name, (node, bridges)) in enumerate(devices.items()):
            chain = [f"0000:{bus:x}{depth}:00.0" for depth in range(bridges + 1)]
            place = tmp_path.joinpath(f"devices/pci0000:{bus:x}0", *chain)
            place.mkdir(parents=True)
            (place / "numa_node").write_text(f"{node}\n")
            (place / "driver").symlink_to(tmp_path / "bus/pci/drivers/mlx5_core")
            (tmp_path / "class/infiniband" / name).mkdir(parents=True)
            (tmp_path / "class/infiniband" / name / "device").symlink_to(place)

    return make


def chosen(*cores):
    return "".join(device.name for device in rdma.assign(rdma.find_devices(), cores))


def test_a_device_is_found_with_its_place(machine):
    assert rdma.find_devices() == []
    machine(TWO_SOCKETS, a=(1, 3), b=(-1, 1))
    assert rdma.find_devices() == [("a", "mlx5_core", 1, 3), ("b", "mlx5_core", None, 1)]


def test_a_rank_takes_a_device_of_its_node_even_if_that_is_shared_or_behind_a_switch(machine):
    machine(TWO_SOCKETS, a=(1, 3), b=(0, 1))
    assert chosen([0], [4], [5], [6]) == "baaa"


def test_on_one_node_the_device_behind_the_fewest_bridges_is_nearest(machine):
    machine(TWO_SOCKETS, a=(0, 3), b=(0, 1))
    assert chosen([0]) == "b"


def test_a_device_on_the_processor_does_not_leave_those_behind_switches_idle(machine):
    machine(TWO_SOCKETS, a=(0, 3), b=(0, 3), c=(0, 1))
    assert chosen([0], [1], [2], [3]) == "cabc"


def test_a_node_without_a_device_uses_the_nearest_node(machine):
    machine(FOUR_NODES, a=(0, 1), b=(3, 1))
    assert chosen([8], [4]) == "ba"


def test_ranks_spread_over_equally_near_devices(machine):
    machine(TWO_SOCKETS, a=(0, 1), b=(0, 1), c=(1, 1), d=(1, 1))
    assert chosen([0], [4], [1], [5], [2]) == "acbda"
    assert chosen(*[range(8)] * 5) == "abcda"


def test_a_rank_that_may_run_anywhere_leaves_a_bound_one_its_device(machine):
    machine(TWO_SOCKETS, a=(0, 1), b=(1, 1))
    assert chosen(range(8), [0]) == "ba"


@pytest.mark.parametrize("distances", [[], ["", "junk"]])
def test_a_machine_that_says_little_still_spreads_its_ranks(machine, distances):
    machine(distances, a=(-1, 1), b=(-1, 1))
    assert chosen([0], [4], [99]) == "aba"


def offer(device, host, speed=100e9, provider="verbs;ofi_rxm"):
    return SimpleNamespace(provider=provider, device=device, host=host, speed=speed)


@pytest.mark.parametrize(
    ("offers", "named", "expected"),
    [
        ([offer("a", "127.0.0.1"), offer("b", "192.0.2.2")], [], "b"),
        ([offer("a", "127.0.0.1"), offer("b", "192.0.2.2")], ["lo"], "a"),
        ([offer("a", "192.0.2.1"), offer("b", "192.0.2.2")], ["lo"], "b"),
        ([offer("a", "192.0.2.1"), offer("b", "192.0.2.2", 25e9)], [], "a"),
        ([offer(f"{name}-rdm", "", provider="efa") for name in "ab"], [], "b-rdm"),
    ],
)
def test_a_named_interface_and_speed_come_before_distance(machine, offers, named, expected):
    from plait.bootstrap.transports import providers  # It needs the engine.

    machine(TWO_SOCKETS, a=(0, 1), b=(1, 1))
    ranks = [{"machine": "other", "cores": "1"}, {"machine": "own", "cores": "10"}]
    startup = SimpleNamespace(rank=1, peer_infos=ranks, settings=SimpleNamespace(interface=named))
    assert providers._nearest(startup, offers, rdma.find_devices(), "127.0.0.1").device == expected
