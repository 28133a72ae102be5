"""Why a start-up has failed, in the form that passes from rank to rank."""

from plait.bootstrap import schema
from plait.errors import MismatchError, PeerLostError, StallError

Verdict = MismatchError | PeerLostError | StallError

_KINDS = {kind.__name__: kind for kind in (MismatchError, PeerLostError, StallError)}


def of(error: BaseException, rank: int) -> Verdict:
    """What `error` on that rank means to the others."""
    if isinstance(error, Verdict):
        return error
    cause = str(error) or type(error).__name__
    return PeerLostError(f"rank {rank} failed during start-up: {cause}", [rank])


def spell(verdict: Verdict) -> list[object]:
    return [type(verdict).__name__, str(verdict), verdict.ranks]


def read(body: object, author: int) -> Verdict:
    match body:
        # A rank with a wrong idea of the size may have a number beyond it.
        case [str(kind), str(text), ranks] if kind in _KINDS and schema.are_ranks(ranks, 1 << 32):
            return _KINDS[kind](text, ranks)
    return schema.malformed(author)
