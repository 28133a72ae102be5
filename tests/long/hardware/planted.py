"""Faults that the values stage plants, to show that its checks can fail on this device."""

import torch

from plait.gpu import layout
from tests.long.hardware.arrays import Arrays
from tests.long.hardware.cases import Case, candidate_of
from tests.long.hardware.group import Group, Stalled

CASE = Case("broadcast", 2, 100, algorithm="direct")


def stale_message(streams, draw):
    """A receiver takes the message of the call before, as it might if a fence were missing."""
    candidate, first, second = (
        candidate_of(CASE, streams.multiprocessors),
        Arrays(draw, CASE),
        Arrays(draw, CASE),
    )
    with Group(streams, 2) as group:
        prepared = group.prepare(CASE, candidate)  # Both calls have one stamp, as in a graph.
        group.run([group.step(CASE, candidate, first, prepared)])
        counter = layout.first_inbox(1, 0, candidate.protocol) + layout.RECEIVED
        group.kernels[1].memory.own[counter : counter + 8].view(torch.int64).sub_(1)
        group.run([group.step(CASE, candidate, second, prepared)])
    return second.faults()


def overrun(streams, draw):
    """The kernels move one element more than the arrays have."""
    longer, arrays = CASE._replace(elements=CASE.elements + 1), Arrays(draw, CASE)
    with Group(streams, 2) as group:
        group.run([group.step(longer, candidate_of(longer, streams.multiprocessors), arrays)])
    return arrays.faults()


def wrong_address(streams, draw):
    """A message goes to memory that no rank reads, so only the timer can end the wait for it."""
    decoy = torch.zeros(
        layout.memory_bytes(2), dtype=torch.uint8, device=streams.device.torch_device
    )

    def misdirect(rank, addresses):
        return addresses if rank else [addresses[0], decoy.data_ptr()]

    with Group(streams, 2, misdirect) as group:
        group.timeout, arrays = 0.5, Arrays(draw, CASE)
        try:
            group.run([group.step(CASE, candidate_of(CASE, streams.multiprocessors), arrays)])
        except Stalled as stall:
            return [str(stall)]
    return []


# Each with what must be said of it.
FAULTS = {
    stale_message: "rank 1's output has",
    overrun: "the guard of rank 1's output has",
    wrong_address: "stopped after",
}
