"""PyTorch's groups between hosts: behind a firewall, encrypted, and with coalesced calls."""

import ssl
import time

import torch
import torch.distributed as dist

from tests.frameworks.pytorch import ranks
from tests.frameworks.pytorch.tensors import total
from tests.support.network import own_listening_ports


def in_several_groups(rank):
    ranks.join("store", rank, 4)
    for members in [0, 1, 2, 3], [0, 2], [1, 2], [1, 3], [2, 3]:
        group = dist.new_group(members)
        if rank in members:
            assert total(10**rank, group) == sum(10**member for member in members)
        ssl.create_default_context()
    ports = own_listening_ports()
    dist.barrier()
    return ports


def test_groups_share_one_port_with_encryption(cluster, tmp_path):
    hosts = [cluster.host(), cluster.host()]
    for host in hosts:
        host.firewall("20000-20001")
    places = [host for host in hosts for _ in range(2)]
    env = {"PLAIT_PORTS": "20000-20001", "PLAIT_ENCRYPT": "1"}
    seen = ranks.run(tmp_path, 4, in_several_groups, env=env, places=places)
    assert sorted(map(sorted, seen)) == [[20000], [20000], [20001], [20001]]


def coalesced_sums(rank):
    ranks.join("store", rank, 2)
    tensors = [torch.full([1 + i % 3], i + rank) for i in range(50)]
    options = dist.AllreduceCoalescedOptions()
    options.asyncOp = False
    time.sleep(0.05 * rank)
    dist.group.WORLD.allreduce_coalesced(tensors, options)  # It blocks, so there is no wait.
    assert all(x.eq(2 * i + 1).all() for i, x in enumerate(tensors))


def test_a_blocking_coalesced_call_between_hosts_has_ended_when_it_returns(cluster, tmp_path):
    ranks.run(tmp_path, 2, coalesced_sums, places=[cluster.host(), cluster.host()])
