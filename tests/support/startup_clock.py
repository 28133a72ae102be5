"""For a rank before `init`: keeps a busy machine from setting off start-up's time limits early."""

import math
from unittest import mock

from plait.bootstrap.deadline import Deadline
from plait.bootstrap.rendezvous import star
from tests.support.patching import patch
from tests.support.shell import DEADLINE


def no_timeout(until=lambda: False):
    """Start-up times out only once its time is up and `until()` holds."""
    attend, left = Deadline.attend, Deadline.left

    def attend_patiently(deadline, *arguments):
        if until():
            return attend(deadline, *arguments)
        with mock.patch.object(deadline, "_end", math.inf):
            return attend(deadline, *arguments)

    patch(Deadline, "attend", attend_patiently)
    patch(Deadline, "left", lambda deadline: left(deadline) if until() else DEADLINE)


def no_warning(until):
    is_overdue = Deadline.is_overdue
    patch(Deadline, "is_overdue", lambda deadline: until() and is_overdue(deadline))


def long_roll_calls():
    """For jobs in which every rank that has come can answer."""
    patch(star, "_ROLL_SECONDS", DEADLINE)
    patch(star, "_GRACE_SECONDS", DEADLINE)


def set_once_admitted(event, count):
    """Rank 0 sets the event when so many others have come."""
    add = star.RendezvousServer.add

    def counting(server, *arguments):
        add(server, *arguments)
        if len(server.framed_connections) == count:
            event.set()

    patch(star.RendezvousServer, "add", counting)
