"""Rank 0 listens until all ranks have called, and the calls become a rendezvous."""

import errno
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from plait._util.text import counted
from plait.bootstrap import addresses, root_address, schema, tls
from plait.bootstrap.acceptor import Acceptor, Listener
from plait.bootstrap.auth.challenge import Authenticator, Member, label_of
from plait.bootstrap.deadline import TICK, Deadline
from plait.bootstrap.exit_stack import ForkSafeExitStack
from plait.bootstrap.rendezvous.connector import Connector
from plait.bootstrap.rendezvous.star import RendezvousServer, StarRendezvous
from plait.bootstrap.root_address import RootAddress
from plait.bootstrap.transports import local_peers
from plait.errors import MismatchError, PeerLostError, PlaitError
from plait.settings import Settings

# After a failure rank 0 waits this long for ranks still to come, who have no other way to hear.
_LINGER_SECONDS = 1.0
# A caller with no secret in common may be a stranger. Start-up fails unless the rank that it
# claimed to be comes within this time.
_REFUSAL_SECONDS = 5.0


def meet_at(
    root: RootAddress, member: Member, settings: Settings, deadline: Deadline, stack: ExitStack
) -> StarRendezvous:
    label = label_of(root.name)
    caller = Connector(member, label, settings, deadline, root.description, root.advice)
    rendezvous: StarRendezvous
    try:
        if member.rank:
            rendezvous = caller.call(root.socket_addresses, stack, may_be_taken=len(root.ports) > 1)
            host: str | None = caller.host
        else:
            name = os.urandom(16).hex()
            rendezvous = server = RendezvousServer(
                member.size, deadline, settings.heartbeat_timeout
            )
            with ForkSafeExitStack() as listening:
                listeners = listen_locally(name, settings, listening)
                listeners.append(listening.enter_context(_listen(root, member, caller, deadline)))
                admit_all(server, listeners, Authenticator(member, [label], name), stack)
            ends = (framed.connection.getsockname() for framed in server.framed_connections)
            used = (addresses.plain(end[0]) for end in ends if isinstance(end, tuple))
            host = addresses.first_outside(used)
    except PlaitError:  # A StallError is an OSError too.
        raise
    except (OSError, UnicodeError) as error:
        raise PlaitError(f"rank {member.rank} cannot use {root.description}: {error}") from None
    with rendezvous.sharing_failures():
        rendezvous.host = agree_on_host(rendezvous, host)
    return rendezvous


def listen_locally(name: str, settings: Settings, listening: ExitStack) -> list[Listener]:
    listeners: list[Listener] = [local_peers.listen(f"\0plait-{name}", listening)]
    if settings.socket_dir:
        listeners.append(local_peers.listen_in(settings.socket_dir, f"plait-{name}", 0, listening))
    return listeners


def _listen(root: RootAddress, member: Member, caller: Connector, deadline: Deadline) -> Listener:
    """Another job's rank 0 holds a port only until its ranks have come, so it is waited for."""
    if root.is_shared:
        listener = root_address.listen_shared(root.hosts[:1], root.ports, member.size)
        listener.expect(label_of(root.name))
        return listener
    was_other_job = True  # It may also have left between the bind and the question.
    while True:
        try:
            return root.listen()
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not was_other_job:
                raise
        other = caller.other_job_at((root.hosts[0] or addresses.LOOPBACK, root.ports[-1]))
        if was_other_job := other is not None:
            deadline.attend([], f" at {root.description} ({other})")
            time.sleep(0.1)


def agree_on_host(rendezvous: StarRendezvous, own: str | None) -> str:
    """Ranks that came by loopback need the address of rank 0 that those of other hosts came to."""
    hosts = rendezvous.exchange(own)
    schema.check(hosts, schema.optional(addresses.is_address))
    return addresses.first_outside([own, *hosts]) or own or hosts[1] or addresses.LOOPBACK


def admit_all(
    server: RendezvousServer,
    listeners: Sequence[Listener],
    authenticator: Authenticator,
    stack: ExitStack,
    look_out: Callable[[], None] = lambda: None,
) -> None:
    """`look_out` is called every tick, and may raise. `listeners` may grow."""
    server.secret = authenticator.secret

    def admit() -> None:
        """For a whole tick, since a look at all who have come takes long in a large job."""
        end = time.monotonic() + TICK
        while server.missing and time.monotonic() < end:
            if admitted := acceptor.admit(TICK):
                (rank, size, key, stance, session), connection = admitted
                stack.enter_context(connection)
                if conflict := tls.conflict({0: authenticator.member.stance, rank: stance}):
                    server.refuse(rank, conflict)
                else:
                    server.add(rank, size, connection, key, session)

    with Acceptor(listeners, len(server.missing), authenticator.handshake) as acceptor:
        try:
            with server.sharing_failures():
                while server.missing:
                    strangers = acceptor.strangers - authenticator.redirected
                    detail = (
                        f", and turned away {counted(strangers, 'caller')}" if strangers else ""
                    )
                    _check_refusals(server, authenticator)
                    server.deadline.attend(server.missing, detail)
                    look_out()
                    admit()
        except (MismatchError, PeerLostError):
            authenticator.only = server.missing  # Any other caller has begun its next start-up.
            end = time.monotonic() + _LINGER_SECONDS
            while server.missing - authenticator.refused.keys() and time.monotonic() < end:
                admit()
            raise


def _check_refusals(server: RendezvousServer, authenticator: Authenticator) -> None:
    times = {
        rank: at for rank, at in authenticator.refused.copy().items() if rank in server.missing
    }
    # Half the timeout at most, so that this is the error that all ranks give.
    if times and time.monotonic() > max(times.values()) + min(
        _REFUSAL_SECONDS, server.deadline.seconds / 2
    ):
        raise authenticator.member.credentials.refusal(times)
