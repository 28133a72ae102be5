"""Turns what the engine knows of a failure into an error that tells its reader what to do."""

from collections.abc import Sequence
from typing import NamedTuple

from plait._native import RankStatus
from plait.errors import (
    MismatchError,
    PeerLostError,
    PlaitError,
    StallError,
    disagreement,
    name_ranks,
    rows,
)
from plait.runtime.monitor import rank_status

_LONGER_TIMEOUT = "If the wait is to be expected, raise the timeout (timeout= or PLAIT_TIMEOUT)."


class Failure(NamedTuple):
    """See native/control/failure.h. `subject` is a call's number, or zero."""

    kind: str
    subject: int
    ranks: list[int]
    calls: list[str]
    detail: str
    statuses: list[RankStatus]


def to_error(failure: Failure, communicator: str, rank: int) -> PlaitError:
    kind, subject, ranks, _, detail, _ = failure
    where = f'communicator "{communicator}"'
    call = f"call {subject} of {where}" if subject else where
    who = name_ranks(ranks)
    if kind == "mismatch":
        return _mismatch(failure, call)
    if kind == "unreceived":
        remedy = "Every send needs a receive with its source and tag."
        return MismatchError(f"{detail}, on {where}\n{remedy}", ranks)
    if kind == "stall":
        return _stall(failure, call)
    if kind == "lost":
        cause = detail or "it exited, was killed or closed the communicator. Its output may say why"
        return PeerLostError(f"{who} left while {call} needed it: {cause}", ranks)
    if kind == "silent":
        remedy = (
            "Its host is down, cut off or frozen. To allow for more, raise PLAIT_HEARTBEAT_TIMEOUT."
        )
        return PeerLostError(f"{who} fell silent while {call} needed it: {detail}\n{remedy}", ranks)
    if kind == "closed":
        return PlaitError(f"{where} is closed")
    message = f"{who} {'aborted' if kind == 'aborted' else 'failed in'} {where}: {detail}"
    return PlaitError(message) if ranks == [rank] else PeerLostError(message, ranks)


def name_job_ranks(error: PlaitError, job_ranks: list[int]) -> None:
    """Add who the blamed ranks of a smaller communicator are in the whole job."""
    error.args = ("\n".join([str(error), *in_whole_job(getattr(error, "ranks", []), job_ranks)]),)


def in_whole_job(blamed: Sequence[int], job_ranks: list[int]) -> list[str]:
    """A line, or none."""
    if all(job_ranks[rank] == rank for rank in blamed):
        return []
    renamed = ", ".join(f"rank {rank} is rank {job_ranks[rank]}" for rank in blamed)
    return [f"In the whole job, its {renamed}."]


def _mismatch(failure: Failure, call: str) -> MismatchError:
    if not failure.subject:
        remedy = "A receive must have the type and length of its message."
        return MismatchError(f"{failure.detail}, on {call}\n{remedy}", set(failure.ranks))
    headline = f"ranks disagree on {call}"
    calls = _calls(failure)
    if len(set(calls.values())) > 1:
        return disagreement(headline, calls, "Every rank must make the same call.")
    # Either a rank left before it could be asked, or the difference is in the ranks' own counts.
    remedy = "Every rank must make the same call, with counts that fit those of the others."
    lines = [f"{headline}: {failure.detail}", *rows(calls), remedy]
    return MismatchError("\n".join(lines), failure.ranks)


def _stall(failure: Failure, call: str) -> StallError:
    where = rank_status.summarise(failure.statuses)
    if not failure.subject:
        lines = [
            f"{failure.detail}, on {call}",
            # A large job has no control sockets to most ranks, and these have not been asked.
            *rows({rank: text for rank, text in where.items() if failure.statuses[rank].pid}),
            "Check the ranks and tags. Ranks that both send first need sendrecv or async_op.",
        ]
    else:
        headline = f"{call} waited {failure.detail} for {name_ranks(failure.ranks)}"
        lines = [headline, *rows(where)]
    return StallError("\n".join([*lines, _LONGER_TIMEOUT]), failure.ranks)


def _calls(failure: Failure) -> dict[int, str]:
    """How a call runs is shown only where nothing else tells two calls apart."""
    known = {rank: text.split("\t") for rank, text in enumerate(failure.calls) if text}
    written = {what for what, _ in known.values()}
    if len(written) == len({tuple(call) for call in known.values()}):
        return {rank: what for rank, (what, _) in known.items()}
    return {rank: f"{what} by {how}" if how else what for rank, (what, how) in known.items()}
