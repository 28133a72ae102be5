"""`shrink`: start a communicator among the survivors, as often as it takes for all to have one."""

from __future__ import annotations

from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING

from plait.bootstrap.deadline import Deadline
from plait.bootstrap.exit_stack import ForkSafeExitStack
from plait.bootstrap.transports import handshake
from plait.errors import PeerLostError, PlaitError
from plait.runtime.faults.membership import MembershipAgreement, View, ViewChanged, turn_away

if TYPE_CHECKING:
    from plait.runtime.communicator import Communicator

_SUFFIX = "/shrunk"


def shrink(parent: Communicator, timeout: float) -> Communicator:
    parent._revoke()
    made: dict[View, Communicator] = {}
    survivors = MembershipAgreement(
        parent,
        parent._ports,
        parent._host,
        parent._secret,
        timeout,
        parent._retained_parents.rivals(),
    )
    with closing(survivors), ExitStack() as unless_kept:
        while survivors.decision is None:
            with suppress(ViewChanged):
                view = survivors.view
                made[view] = _start(parent, survivors, timeout)
                unless_kept.callback(made[view]._close)
                survivors.exchange(None)  # From here on, all have it.
                survivors.decision = view
        survivors.decide(survivors.decision)
        unless_kept.pop_all()
    successor = made.pop(survivors.decision)
    for other in made.values():  # A dropped rank may have decided on one of these.
        other._revoke()
        turn_away(other)
    successor._retained_parents.take_over(parent._retained_parents)
    for failed in (parent, *made.values()):
        if survivors.unproved:
            successor._retained_parents.keep(
                failed, survivors.unproved if failed is parent else set()
            )
        failed._close()
    return successor


def _start(parent: Communicator, survivors: MembershipAgreement, timeout: float) -> Communicator:
    members, settings = list(survivors.view), parent._planning.settings
    survivors.exchange(None)  # However long the last rank takes to come, the handshake is not late.
    try:
        with ForkSafeExitStack() as stack:
            wiring = handshake.connect(
                survivors if len(members) > 1 else None,
                members.index(parent.rank),
                len(members),
                settings,
                Deadline(settings.timeout, survivors.check),
                stack,
            )
            return parent._derive(parent._name.removesuffix(_SUFFIX) + _SUFFIX, members, wiring)
    except (PlaitError, OSError) as error:
        if not survivors.has_given_up:
            # A peer that has an error of its own waits too, and must be the first to give up.
            turns = 2 if isinstance(error, PeerLostError) else 1
            survivors.await_change(turns * (min(settings.heartbeat_timeout, timeout) + 1))
        raise
