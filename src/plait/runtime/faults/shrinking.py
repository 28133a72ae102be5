"""`shrink`: start a communicator among the survivors, as often as it takes for all to have one."""

from contextlib import ExitStack, closing, suppress

from plait._native import ControlPlane
from plait.bootstrap.deadline import Deadline
from plait.bootstrap.exit_stack import ForkSafeExitStack
from plait.errors import PeerLostError, PlaitError
from plait.runtime import pools
from plait.runtime.faults.membership import MembershipAgreement, View, ViewChanged, turn_away
from plait.runtime.state import Comm, Derive, close_at_once

_SUFFIX = "/shrunk"


def shrink(parent: Comm, timeout: float, derive: Derive[Comm]) -> Comm:
    ControlPlane(parent).revoke()
    state, found = parent.internal, parent.internal.pool.connections
    made: dict[View, Comm] = {}
    ports = {peer: each.ports[0] for peer, each in enumerate(state.endpoints) if each.ports}
    rivals = state.retained_parents.rivals()
    agreement = MembershipAgreement(parent, ports, found.host, found.secret, timeout, rivals)
    with closing(agreement), ExitStack() as unless_kept:
        while agreement.decision is None:
            with suppress(ViewChanged):
                view = agreement.view
                made[view] = _start(parent, agreement, timeout, derive)
                unless_kept.callback(close_at_once, made[view])
                agreement.exchange(None)  # From here on, all have it.
                agreement.decision = view
        agreement.decide(agreement.decision)
        unless_kept.pop_all()
    successor = made.pop(agreement.decision)
    for other in made.values():  # A dropped rank may have decided on one of these.
        ControlPlane(other).revoke()
        turn_away(other)
    retained = successor.internal.retained_parents
    retained.take_over(state.retained_parents)
    for failed in (parent, *made.values()):
        if agreement.unproved:
            retained.keep(failed, agreement.unproved if failed is parent else set())
        close_at_once(failed)
    return successor


def _start(
    parent: Comm, agreement: MembershipAgreement, timeout: float, derive: Derive[Comm]
) -> Comm:
    members, settings = list(agreement.view), parent.internal.settings
    agreement.exchange(None)  # However long the last rank takes to come, the handshake is not late.
    try:
        with ForkSafeExitStack() as stack:
            group = pools.connect(
                agreement if len(members) > 1 else None,
                members.index(parent.rank),
                len(members),
                settings,
                Deadline(settings.timeout, agreement.check),
                stack,
                may_share=False,  # The failure may have taken connections with it.
            )
            return derive(parent.internal.name.removesuffix(_SUFFIX) + _SUFFIX, members, group)
    except (PlaitError, OSError) as error:
        if not agreement.has_given_up:
            # A peer that has an error of its own waits too, and must be the first to give up.
            turns = 2 if isinstance(error, PeerLostError) else 1
            agreement.await_change(turns * (min(settings.heartbeat_timeout, timeout) + 1))
        raise
