"""Where ranks are, and that in words, for warnings, errors and `plait status`."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from plait._native import Communicator, ControlPlane, RankStatus
from plait.errors import name_ranks

# A control thread answers well within this, also on a crowded machine.
ANSWER_SECONDS = 0.3

_FAILURES = {
    "mismatch": "a mismatch",
    "lost": "the loss of a rank",
    "silent": "the loss of a rank",
    "stall": "a stall",
    "aborted": "an abort",
}


def of_all(comm: Communicator) -> list[RankStatus]:
    """What each rank last said of itself. This asks nobody."""
    return ControlPlane(comm).statuses()


def state_of(at: RankStatus) -> str:
    """One word. See docs/guides/faults.md."""
    if at.left:
        return "left"
    if not at.pid or at.unanswered >= ANSWER_SECONDS * 0.9:
        return "silent"
    if at.failure:
        return "failed"
    if at.waiting:
        return "waiting"
    return "calling" if at.issued > at.finished else "busy"


def all_answered(statuses: Sequence[RankStatus]) -> bool:
    return all(at.left or not at.unanswered for at in statuses)


def describe(at: RankStatus, blockers: str = "") -> str:
    """`blockers` stands for those of this one rank."""
    last = f"its last call was {at.last}" if at.last else "it has made no call"
    match state_of(at):
        case "left":
            return f"has left; {last}" if at.last else "has left"
        case "silent":
            known = f"; its last known call was {at.last}" if at.last else ""
            return f"does not answer, and may be frozen{known}"
        case "failed":
            return f"stopped by {_FAILURES.get(at.failure, 'an error')}; {last}"
        case "waiting" if _in_collective(at) and at.blockers:
            return f"waiting in {at.waiting}, for {blockers or name_ranks(at.blockers)}"
        case "waiting":
            return f"waiting in {at.waiting}"
        case "calling":
            return f"running call {at.finished + 1}; {last}"
    if at.elsewhere:
        return f"waiting in {at.elsewhere}; here {last}"
    return f"not in a collective; {last}"


def summarise(statuses: Sequence[RankStatus]) -> dict[int, str]:
    """The same for all ranks that wait in one call, so that a large job takes few lines."""
    together = defaultdict(set)
    for rank, at in enumerate(statuses):
        if state_of(at) == "waiting":
            together[at.waiting].add(rank)
    blockers = {call: _outside(statuses, ranks) for call, ranks in together.items()}
    return {rank: describe(at, blockers.get(at.waiting, "")) for rank, at in enumerate(statuses)}


def awaited_by(rank: int, statuses: Sequence[RankStatus]) -> list[int]:
    """Those that have not made the collective in which `rank` waits, or else its blockers."""
    own = statuses[rank]
    late = [
        peer
        for peer, at in enumerate(statuses)
        if at.issued <= own.finished or state_of(at) == "silent"
    ]
    return late if late and _in_collective(own) else own.blockers


def _in_collective(at: RankStatus) -> bool:
    return at.waiting.startswith("call ")


def _outside(statuses: Sequence[RankStatus], ranks: Collection[int]) -> str:
    others = {peer for rank in ranks for peer in statuses[rank].blockers if peer not in ranks}
    return name_ranks(others) if others else "each other"
