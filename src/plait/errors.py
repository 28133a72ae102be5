"""The errors that Plait raises. A bad argument is a plain TypeError or ValueError instead."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from plait._util.text import numbered

# Called whenever a PlaitError is made. At exit, the runtime must watch where it goes.
error_observers: list[Callable[[], None]] = []


def name_ranks(ranks: Iterable[int]) -> str:
    return numbered("rank", given) if (given := set(ranks)) else "its peers"


class PlaitError(RuntimeError):
    """A communicator or a schedule has failed."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        for observer in error_observers:
            observer()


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


def disagreement(headline: str, claims: Mapping[int, str], remedy: str) -> MismatchError:
    """Shows what each rank holds, and blames all that are not in the largest group."""
    groups = _group(claims)
    sizes = sorted(map(len, groups.values()), reverse=True)
    majority = sizes[0] if sizes[1:2] != sizes[:1] else 0
    blamed = [rank for ranks in groups.values() if len(ranks) != majority for rank in ranks]
    return MismatchError("\n".join([headline, *rows(claims), remedy]), blamed)


def rows(claims: Mapping[int, str]) -> list[str]:
    names = {claim: name_ranks(ranks) for claim, ranks in _group(claims).items()}
    width = max(map(len, names.values()), default=0)
    return [f"  {name:{width}}  {claim}" for claim, name in names.items()]


def _group(claims: Mapping[int, str]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for rank, claim in sorted(claims.items()):
        groups[claim].append(rank)
    return groups
