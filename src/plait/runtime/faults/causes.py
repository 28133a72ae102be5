"""Tells all of a process's peers whom to blame if it leaves after a failure."""

import time

from plait._native import Closing, ControlPlane, hides_errors
from plait.errors import MismatchError, PeerLostError, PlaitError, StallError
from plait.runtime import lifetime
from plait.runtime.faults import diagnostics
from plait.runtime.state import State, Told

_FRESH_SECONDS = 10.0  # Peers go by a cause for a minute after they have heard of it.


def report(state: State, failure: diagnostics.Failure, error: PlaitError) -> None:
    """The error may well end this process. Peers that then miss it should not blame it.

    If the program sees it, what it leaves undone on the lost ranks' other communicators is no new
    failure.
    """
    if not isinstance(error, PeerLostError | MismatchError | StallError):
        return
    processes = state.processes
    lost = {processes[rank] for rank in error.ranks if failure.kind in ("lost", "silent")}
    headline = str(error).partition("\n")[0]
    quote = "\n".join([headline, *diagnostics.in_whole_job(error.ranks, state.job_ranks)])
    # Each of many groups may fail for one cause, and all need hear of it only once.
    cause, now = (failure.kind, frozenset(lost) or quote), time.monotonic()
    for comm in lifetime.communicators():
        told = comm.internal.told
        if not told or told.cause != cause or now - told.when > _FRESH_SECONDS:
            ranks = [rank for rank, each in enumerate(comm.internal.processes) if each in lost]
            ControlPlane(comm).report_cause(ranks, quote, failure.kind == "silent")
            told = comm.internal.told = Told(cause, now, bool(ranks))
        if told.names_members and not (lifetime.is_ending() or hides_errors()):
            Closing(comm).pardon()


def withdraw() -> None:
    """After `shrink`. What the failure has left undone on any communicator is no new failure."""
    for comm in lifetime.communicators():
        comm.internal.told = None
        ControlPlane(comm).report_cause([], "", False)
        Closing(comm).pardon()
