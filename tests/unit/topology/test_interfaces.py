"""Discovery from inside real namespaces."""

import pytest

from plait.topology import discovery, interfaces
from testbed import hosts
from tests.support import job


def choices(rank, own):
    def addresses(names, like):
        return [interface.address for interface in interfaces.choose(names, like)]

    assert addresses(["eth1", "eth0"], "127.0.0.1") == [own.address(1), own.address(0)]
    assert addresses(["eth1", own.address(0)], "::1") == [own.address(1, 6), own.address(0)]
    assert addresses(["eth2"], "::1") == [own.address(2)], "only a link-local one is left"
    for name in ("eth3", "eth4"):
        with pytest.raises(ValueError, match=f"'{name}', which is down or has no usable address"):
            interfaces.choose([name], "127.0.0.1")
    assert "eth3" not in [interface.name for interface in interfaces.find_all()]
    # veth says 10 Gbit/s. /sys/class/net is still the machine's here.
    assert interfaces.holding(own.address(1, 6)) == ("eth1", own.address(1, 6), 10e9)


@pytest.mark.skipif(not hosts.HAS_IPV6, reason="this kernel has no IPv6")
def test_interfaces_are_chosen_by_name_family_and_state():
    with hosts.Cluster() as cluster:
        host = cluster.host(interfaces=5)
        host.configure(
            "ip -6 address flush dev eth2 scope global",
            "ip link set eth3 down",
            "ip address flush dev eth4 scope global",
        )
        job.run(1, choices, host, init=False, places=[host])


def description(rank):
    return discovery.describe()


def test_containers_are_told_apart():
    with hosts.Cluster() as cluster:
        first = cluster.container("first")
        places = [first, first, cluster.container("second", network=first), cluster.container()]
        seen = job.run(4, description, init=False, places=places)
    assert [each["host_name"] for each in seen[:3]] == ["first", "first", "second"]
    identities = [each["container"]["identity"] for each in seen]
    networks = [each["namespaces"]["net"] for each in seen]
    assert [identities.index(identity) for identity in identities] == [0, 0, 2, 3]
    assert [networks.index(network) for network in networks] == [0, 0, 0, 3]
    assert {each["machine"] for each in seen} == {discovery.machine_id()}
