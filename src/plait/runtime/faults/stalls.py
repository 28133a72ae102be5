"""The warning that comes before a timeout. Of all the ranks that wait, one gives it."""

import sys
import time

from plait import errors
from plait._native import ControlPlane, RankStatus
from plait.bootstrap.timeouts import warn_of_wait
from plait.errors import name_ranks
from plait.runtime.faults import diagnostics
from plait.runtime.monitor import rank_status
from plait.runtime.state import BaseCommunicator


def warn(comm: BaseCommunicator) -> None:
    """For a rank whose engine has just taken the warning on."""
    # In a large job, a rank asks all only if those that it is connected to leave the warning to it.
    for everyone in (False, True):
        found = _ask(ControlPlane(comm), everyone)
        own = found[comm.rank]
        if not own.warned:  # The call has moved on meanwhile.
            return
        # An earlier warning counts if it came during this wait, and so has shown it.
        began = time.time() - own.waited
        claims = [(at.warned, rank) for rank, at in enumerate(found) if at.warned > began]
        if min(claims, default=(own.warned, comm.rank)) < (own.warned, comm.rank):
            return
    awaited = rank_status.awaited_by(comm.rank, found)
    rows = errors.rows(rank_status.summarise(found))
    what = (
        f"rank {comm.rank} has waited {own.waited:.3g} s for {name_ranks(awaited)} "
        f'on communicator "{comm.internal.name}"'
    )
    detail = "\n".join(rows + diagnostics.in_whole_job(awaited, comm.internal.job_ranks))
    if sys.is_finalizing():  # `logging` can no longer be imported.
        print(f"plait: {what}\n{detail}", file=sys.stderr)
    else:
        warn_of_wait(what, detail)


def _ask(control: ControlPlane, everyone: bool) -> list[RankStatus]:
    control.probe(everyone)
    end = time.monotonic() + rank_status.ANSWER_SECONDS
    while not rank_status.all_answered(found := control.statuses()) and time.monotonic() < end:
        time.sleep(0.005)
    return found
