"""The errors that Plait raises. A bad argument is a plain TypeError or ValueError instead."""

from collections.abc import Iterable
from itertools import groupby


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(set(ranks))
    spans = []
    for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(spans)}" if ordered else "its peers"


class PlaitError(RuntimeError):
    """A communicator or a schedule has failed."""


class _RankError(PlaitError):
    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class MismatchError(_RankError):
    """Ranks disagree on a call. `ranks` differ from the majority, or are all if there is none."""


class PeerLostError(_RankError):
    """The `ranks` left the job while this rank depended on them."""


class StallError(_RankError, TimeoutError):
    """The timeout passed while this rank waited for `ranks`."""


class RoutingError(_RankError, ValueError):
    """The counts or indices of `ranks` were wrong when their call started.

    Every rank gets this from that call, and the communicator goes on working.
    """


class VerificationError(PlaitError):
    """A schedule is wrong.

    `fault` is the kind: "malformed", "deadlock", "race", "unwritten", "input", "result", "link" or
    "precision". `rank`, `lane`, `step` and `chunk` say where, as far as they apply.
    """

    def __init__(
        self,
        message: str,
        fault: str = "malformed",
        rank: int | None = None,
        lane: int | None = None,
        step: int | None = None,
        chunk: str | None = None,
    ) -> None:
        super().__init__(message)
        self.fault = fault
        self.rank = rank
        self.lane = lane
        self.step = step
        self.chunk = chunk
