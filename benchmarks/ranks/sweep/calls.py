"""The communicator's other forms: counts, lists, results that Plait allocates, and messages.

Where shares are uneven, rank 0 has a third of the elements. MPI's displacements are computed
outside the timed loop.
"""

from functools import partial

import numpy as np

from ranks.sweep import trials
from ranks.sweep.trials import (
    MEDIUM,
    ROOT,
    UNSIZED,
    Case,
    Check,
    Trial,
    returns,
    total,
    values,
    writes,
)

SIZES = (92, MEDIUM, 4_000_012)
COUNTS, LISTS, ALLOCATED, MESSAGES = "Counts", "Lists", "Separate results", "Barrier and messages"


def uneven(nbytes: int) -> tuple[list[int], tuple[list[int], list[int]]]:
    """The counts, and the counts with their displacements."""
    first = nbytes // 4 // 3
    counts = [first, nbytes // 4 - first]
    return counts, (counts, [0, first])


def share(whole: np.ndarray, counts: list[int], rank: int) -> np.ndarray:
    return np.split(whole, counts[:1])[rank]


def gathered(counts: list[int]) -> np.ndarray:
    return np.concatenate([values(rank, count) for rank, count in enumerate(counts)])


def all_gather(form: str, rank: trials.Rank, nbytes: int) -> Trial:
    comm, world, (counts, layout) = rank.comm, rank.world, uneven(nbytes)
    x, out = rank.input(counts[rank.rank]), rank.empty(sum(counts))
    source, target, found = rank.typed(x), rank.typed(out, layout), np.zeros(2, np.intc)
    check = writes(out, gathered(counts))
    if form == "counts":
        ways = {"Allgatherv": lambda: world.Allgatherv(source, target)}
        return Trial(lambda: comm.all_gather(x, out=out, counts=counts), check, ways)
    own, learnt = np.array([x.size], np.intc), rank.typed(out, found)
    ways = {"Allgatherv": lambda: (world.Allgather(own, found), world.Allgatherv(source, learnt))}
    return Trial(lambda: comm.all_gather(x, out=out, counts="auto"), check, ways)


def gather(rank: trials.Rank, nbytes: int) -> Trial:
    comm, world, (counts, layout) = rank.comm, rank.world, uneven(nbytes)
    x, out = rank.input(counts[rank.rank]), rank.empty(sum(counts)) if rank.is_root else None
    source, target = rank.typed(x), rank.typed(out, layout) if rank.is_root else None
    check = writes(out, gathered(counts)) if rank.is_root else returns(None)
    ways = {"Gatherv": lambda: world.Gatherv(source, target)}
    return Trial(lambda: comm.gather(x, out=out, counts=counts), check, ways)


def scatter(rank: trials.Rank, nbytes: int) -> Trial:
    comm, world, (counts, layout) = rank.comm, rank.world, uneven(nbytes)
    x, out = rank.input(sum(counts)) if rank.is_root else None, rank.empty(counts[rank.rank])
    source, target = rank.typed(x, layout) if rank.is_root else None, rank.typed(out)
    check = writes(out, share(values(ROOT, sum(counts)), counts, rank.rank))
    ways = {"Scatterv": lambda: world.Scatterv(source, target)}
    return Trial(lambda: comm.scatter(x, out=out, counts=counts), check, ways)


def reduce_scatter(rank: trials.Rank, nbytes: int) -> Trial:
    comm, world, (counts, _) = rank.comm, rank.world, uneven(nbytes)
    x, out = rank.input(sum(counts)), rank.empty(counts[rank.rank])
    source, target = rank.typed(x), rank.typed(out)
    check = writes(out, share(total(sum(counts)), counts, rank.rank))
    ways = {"Reduce_scatter": lambda: world.Reduce_scatter(source, target, counts)}
    return Trial(lambda: comm.reduce_scatter(x, out=out, counts=counts), check, ways)


def all_to_all(form: str, rank: trials.Rank, nbytes: int) -> Trial:
    comm, world, (counts, layout) = rank.comm, rank.world, uneven(nbytes)
    own = counts[rank.rank]
    x, out, got = rank.input(sum(counts)), rank.empty(2 * own), [own, own]
    source, target = rank.typed(x, layout), rank.typed(out, (got, [0, own]))
    expected = np.concatenate([share(values(each, x.size), counts, rank.rank) for each in range(2)])
    check = writes(out, expected)
    if form == "counts":
        return Trial(
            lambda: comm.all_to_all(x, out=out, send_counts=counts, recv_counts=got),
            check,
            {"Alltoallv": lambda: world.Alltoallv(source, target)},
        )
    sent, found = np.array(counts, np.intc), np.zeros(2, np.intc)
    learnt = rank.typed(out, found)
    ways = {"Alltoallv": lambda: (world.Alltoall(sent, found), world.Alltoallv(source, learnt))}
    return Trial(lambda: comm.all_to_all(x, out=out, send_counts=counts), check, ways)


def listed(call: str, rank: trials.Rank, nbytes: int) -> Trial:
    """For MPI, the peer's part travels as a message and NumPy deals with the rank's own part."""
    comm, world, own, other, block = rank.comm, rank.world, rank.rank, rank.other, nbytes // 8 or 1
    xs, outs = ([rank.empty(block) for _ in range(2)] for _ in range(2))
    inputs = [values(each, 2 * block).reshape(2, block) for each in range(2)]
    xs[0][:], xs[1][:] = inputs[own]
    x, out = xs[own], outs[own]
    source = rank.typed(x if call == "all_gather" else xs[other])
    target, rest = rank.typed(outs[other]), (x, outs[other], out)
    plait, finish, expected = {
        "all_gather": (
            lambda: comm.all_gather(x, out=outs),
            partial(np.copyto, out, x),
            {each: inputs[each][each] for each in range(2)},
        ),
        "reduce_scatter": (
            lambda: comm.reduce_scatter(xs, out=out),
            partial(np.add, *rest),
            {own: inputs[0][own] + inputs[1][own]},
        ),
        "all_to_all": (
            lambda: comm.all_to_all(xs, out=outs),
            partial(np.copyto, out, x),
            {each: inputs[each][own] for each in range(2)},
        ),
    }[call]
    check = Check(
        lambda _: all(np.array_equal(outs[index], part) for index, part in expected.items()),
        lambda: [part.fill(0) for part in outs],
    )
    ways = {"Sendrecv": lambda: (world.Sendrecv(source, other, 0, target, other), finish())}
    return Trial(plait, check, ways)


def allocated(call: str, rank: trials.Rank, nbytes: int) -> Trial:
    comm, world, block = rank.comm, rank.world, nbytes // 8 or 1
    x = rank.input(block if call == "all_gather" else 2 * block)
    parts = [share(values(each, 2 * block), [block], rank.rank) for each in range(2)]
    plait, name, expected = {
        "all_gather": (lambda: comm.all_gather(x), "Allgather", gathered([block, block])),
        "reduce_scatter": (lambda: comm.reduce_scatter(x), "Reduce_scatter_block", sum(parts)),
        "all_to_all": (lambda: comm.all_to_all(x), "Alltoall", np.concatenate(parts)),
    }[call]
    method, source, count = getattr(world, name, None), rank.typed(x), expected.size

    def mpi() -> np.ndarray:
        out = np.empty(count, np.float32)
        method(source, [out, source[-1]])
        return out

    return Trial(plait, returns(expected), {name: mpi})


def all_reduce_to_out(rank: trials.Rank, nbytes: int) -> Trial:
    comm, world, x, out = rank.comm, rank.world, rank.input(nbytes // 4), rank.empty(nbytes // 4)
    source, target = rank.typed(x), rank.typed(out)
    ways = {"Allreduce": lambda: world.Allreduce(source, target)}
    return Trial(lambda: comm.all_reduce(x, out=out), writes(out, total(x.size)), ways)


def barrier(rank: trials.Rank, _: int) -> Trial:
    comm, world = rank.comm, rank.world
    return Trial(lambda: comm.barrier(), returns(None), {"Barrier": lambda: world.Barrier()})


def sendrecv(rank: trials.Rank, nbytes: int) -> Trial:
    comm, world, other, count = rank.comm, rank.world, rank.other, nbytes // 4
    x, out = rank.input(count), rank.empty(count)
    source, target = rank.typed(x), rank.typed(out)
    return Trial(
        lambda: comm.sendrecv(x, other, out, other),
        writes(out, values(other, count)),
        {"Sendrecv": lambda: world.Sendrecv(source, other, 0, target, other)},
    )


def probed(rank: trials.Rank, nbytes: int) -> Trial:
    """A round trip in which each rank learns the message's source, tag and length first."""
    comm, world, other, x = rank.comm, rank.world, rank.other, rank.input(nbytes // 4)
    source, status = rank.typed(x), rank.mpi and rank.mpi.Status()

    def plait() -> np.ndarray:
        found = comm.probe()
        out = np.empty(found.length, np.float32)
        comm.recv(out, found.source, found.tag)
        return out

    def mpi() -> np.ndarray:
        message = world.Mprobe(status=status)
        out = np.empty(status.Get_count(source[-1]), np.float32)
        message.Recv([out, source[-1]])
        return out

    return Trial(
        rank.round_trip(lambda: comm.send(x, other), plait),
        returns(values(other, x.size)),
        {"Mprobe": rank.round_trip(lambda: world.Send(source, other), mpi)},
    )


SHARED_OUT = ("all_gather", "reduce_scatter", "all_to_all")
CASES = {
    "all_gather, counts": Case(partial(all_gather, "counts"), SIZES, COUNTS),
    'all_gather, counts="auto"': Case(partial(all_gather, "auto"), SIZES, COUNTS),
    "gather, counts": Case(gather, SIZES, COUNTS),
    "scatter, counts": Case(scatter, SIZES, COUNTS),
    "reduce_scatter, counts": Case(reduce_scatter, SIZES, COUNTS),
    "all_to_all, counts": Case(partial(all_to_all, "counts"), SIZES, COUNTS),
    "all_to_all, only send_counts": Case(partial(all_to_all, "auto"), SIZES, COUNTS),
    **{f"{call}, lists": Case(partial(listed, call), SIZES, LISTS) for call in SHARED_OUT},
    **{f"{call}, no out": Case(partial(allocated, call), SIZES, ALLOCATED) for call in SHARED_OUT},
    "all_reduce, out": Case(all_reduce_to_out, SIZES, ALLOCATED),
    "barrier": Case(barrier, UNSIZED, MESSAGES),
    "sendrecv": Case(sendrecv, SIZES, MESSAGES),
    "probe, recv, and back": Case(probed, SIZES, MESSAGES),
}

Rank = partial(trials.Rank, CASES)
