"""Tells all of a process's peers whom to blame if it leaves after a failure."""

from plait._native import Closing, ControlPlane, hides_errors
from plait.errors import MismatchError, PeerLostError, PlaitError, StallError
from plait.runtime import lifetime
from plait.runtime.faults import diagnostics
from plait.runtime.state import State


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
    for comm in lifetime.communicators():
        ranks = [rank for rank, each in enumerate(comm.internal.processes) if each in lost]
        ControlPlane(comm).report_cause(ranks, quote, failure.kind == "silent")
        if ranks and not (lifetime.is_ending() or hides_errors()):
            Closing(comm).pardon()


def withdraw() -> None:
    """After `shrink`. What the failure has left undone on any communicator is no new failure."""
    for comm in lifetime.communicators():
        ControlPlane(comm).report_cause([], "", False)
        Closing(comm).pardon()
