"""Prove a relay from the contracts of its two compositions, which are proved on their own."""

from typing import NoReturn

from plait.errors import VerificationError
from plait.language.collectives import REDUCTIONS
from plait.language.composition import Relay
from plait.language.places import INPUT


def check_relay(relay: Relay) -> int | None:
    """Show that the rank adds one chunk of all inputs in rank order, and ends with the right sums.

    Returns that chunk's position in the input, or None for a rank that adds nothing.
    """

    def fail(problem: str) -> NoReturn:
        raise VerificationError(f"{relay.name} is wrong: {problem}", "result")

    job, rank, inward = relay.collective, relay.rank, relay.inward.collective
    if not isinstance(job, REDUCTIONS):
        fail(f"{job} has nothing to add")
    for leg in relay.legs():
        contract = leg.collective
        fits = (contract.ranks, contract.parts, leg.rank) == (job.ranks, 1, rank)
        if isinstance(contract, REDUCTIONS) or not fits:
            fail(f"{leg.name} does not just move whole blocks among the job's ranks")

    chunks = job.chunks(rank, INPUT)
    inputs = [inward.input_blocks(peer) for peer in range(job.ranks)]
    if any(len(blocks) != chunks for blocks in inputs):
        fail(f"{inward} does not take the {chunks} chunks of each rank's input")
    operands, own = list(inward.output_blocks(rank)), []
    if operands:
        own = [operands[0] % chunks]
        if operands != [blocks[own[0]] for blocks in inputs]:
            fail(f"rank {rank} does not get one chunk of every input, in rank order")

    ends_with = own
    if relay.outward:  # Its blocks are the job's chunks, by number.
        if list(relay.outward.collective.input_blocks(rank)) != own:
            fail(f"rank {rank} does not hand on the sum that it makes")
        ends_with = list(relay.outward.collective.output_blocks(rank))
    wanted = [b * job.parts + part for b in job.output_blocks(rank) for part in range(job.parts)]
    if ends_with != wanted:
        fail(f"rank {rank} does not end with the sums that {job} gives it")
    return own[0] if own else None
