"""Messages of several chunks on the engine, and an all-to-all with counts that forwards blocks."""

import random
from pathlib import Path

import numpy as np
import pytest

import plait
from plait.planner import candidates
from plait.planner.targets import cpu
from tests.support import job
from tests.support.patching import patch
from tests.unit.compiler.programs import random_algorithm

# In elements: some chunks empty, all in one slice, and several slices.
LENGTHS = [1, 37, 3000, 70_001]


def always_join():
    patch(candidates.Joined, "time", lambda *_: 0.0)


def array(values, strided):
    return np.repeat(values, 2)[::2] if strided else values.copy()


def check(comm, collective, algorithm, length, strided):
    size, rank = comm.size, comm.rank
    counts = [length + (each % 3 - 1) * (length // 2) for each in range(size)]
    edges = np.cumsum([0, *counts])
    own = slice(edges[rank], edges[rank + 1])
    inputs = np.arange(edges[-1]) % 251.0 + np.arange(size)[:, None] * size
    x = array(inputs[rank], strided)
    call = getattr(comm, collective)
    if collective == "all_reduce":
        return call(x, "avg", algorithm=algorithm), inputs.mean(axis=0)
    if collective == "all_gather":
        x = array(inputs[0, own], strided)
        return call(
            x, counts=counts, out=array(0 * inputs[0], strided), algorithm=algorithm
        ), inputs[0]
    if collective == "reduce_scatter":
        return call(x, counts=counts, algorithm=algorithm), inputs.sum(axis=0)[own]
    blocks = inputs[:, : inputs.shape[1] // size * size].reshape(size, size, -1)
    x = array(blocks[rank].ravel(), strided)
    return call(x, algorithm=algorithm), blocks[:, rank].ravel()


def joined(comm):
    always_join()
    named = [("all_reduce", "recursive_halving")]
    named += [(each, "bruck") for each in ("all_gather", "reduce_scatter", "all_to_all")]
    drawn = [random_algorithm(seed, comm.size) for seed in range(40)]
    drawn = [each for each in drawn if plait.compile(each, comm.size).most_chunks > 1]
    own = [(each.collective.name, each) for each in drawn if not each.collective.has_root]
    assert len(own) > 5
    for collective, algorithm in named + own[:8]:
        for number, length in enumerate(LENGTHS):
            result, expected = check(comm, collective, algorithm, length, (number + comm.rank) % 2)
            assert np.array_equal(result, expected), (collective, algorithm, length)


def test_they_carry_uneven_strided_and_sliced_chunks(transport):
    job.run(5, joined, env=transport)


def segments_sent():
    lines = Path("/proc/net/snmp").read_text().splitlines()
    names, values = (line.split() for line in lines if line.startswith("Tcp:"))
    return int(values[names.index("OutSegs")])


def counting_packets(comm):
    def packets(call):
        call()
        before = segments_sent()
        for _ in range(200):
            call()
        return (segments_sent() - before) / 200

    patch(cpu, "_CELL_BYTES", (64,))  # So that a message fits a packet.
    x, counts = np.ones(256, np.float32), [2] * comm.size
    return (
        packets(lambda: comm.all_reduce(x, "max", algorithm="recursive_halving")),
        packets(
            lambda: comm.all_to_all(
                x[:16], send_counts=counts, recv_counts=counts, algorithm="bruck"
            )
        ),
    )


def test_a_short_call_sends_one_packet_a_round(cluster):
    """A packet of data may draw one that only acknowledges it."""
    places = [cluster.host() for _ in range(8)]
    for halving, bruck in job.run(8, counting_packets, places=places):
        assert 6 <= halving <= 12.5 and 3 <= bruck <= 6.5


def uneven(comm, algorithms):
    dice, size, rank = random.Random(0), comm.size, comm.rank
    for algorithm in algorithms:
        # Around every length that a cell may have, less its eight bytes for the count.
        near_a_cell = [(cell - 8) // 4 + more for cell in cpu._CELL_BYTES for more in (0, 1)]
        for turn, lengths in enumerate([[0], [0, 1, 3], near_a_cell, [0, 2, 40_000]] * 2):
            counts = np.array([dice.choices(lengths, k=size) for _ in range(size)])

            def block(sender, receiver, counts=counts):
                return np.arange(counts[sender, receiver], dtype=np.int32) + 100 * sender + receiver

            x = array(np.concatenate([block(rank, peer) for peer in range(size)]), turn > 3)
            expected = np.concatenate([block(peer, rank) for peer in range(size)])
            given = {"send_counts": counts[rank], "recv_counts": counts[:, rank]}
            out = array(np.zeros_like(expected), turn > 3)
            comm.all_to_all(x, out=out, algorithm=algorithm, **given)
            assert np.array_equal(out, expected), (algorithm, lengths)


@pytest.mark.parametrize("transport", ["tcp", "mixed"], indirect=True)
def test_an_all_to_all_with_counts_takes_any_algorithm(transport):
    job.run(6, uneven, ["bruck", "hierarchical", "butterfly"], env=transport)


def miscounted(comm):
    expected = [1, 1, 1, 1 + (comm.rank == 0)]
    with pytest.raises(plait.MismatchError, match="rank 3 sent rank 0 8 bytes where it expects 16"):
        comm.all_to_all(np.ones(4), send_counts=[1] * 4, recv_counts=expected, algorithm="bruck")
        comm.barrier()


def test_counts_that_disagree_are_found_in_the_opening():
    job.run(4, miscounted, env=job.TCP)


def adding_the_own_input_first(comm):
    @plait.algorithm(plait.AllReduce, chunks=4)
    def own_first(p):
        for rank in p.ranks:
            inputs = [p.chunk((rank + k) % p.size, plait.INPUT, 0, count=4) for k in p.ranks]
            p.reduce(inputs, into=p.chunk(rank, plait.OUTPUT, 0, count=4))

    with pytest.warns(Warning, match="own_first may give ranks different bits"):
        comm.all_reduce(np.ones(4, np.float32), algorithm=own_first)


def test_joined_messages_keep_the_warning_of_different_bits():
    job.run(4, adding_the_own_input_first)
