"""Makes ready to reach the ranks that share no memory with this one."""

import math
import socket
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from plait import _native
from plait.bootstrap import acceptor, addresses, schema, sockets, tls
from plait.bootstrap.shared_listener import FIREWALL_ADVICE, SharedListener
from plait.bootstrap.tokens import token_of
from plait.bootstrap.transports.endpoints import Startup
from plait.compiler.plan import CHANNEL_LIMIT
from plait.errors import PeerLostError, PlaitError
from plait.topology import Network, interfaces
from plait.topology.interfaces import Interface

# A peer that is listening answers at once. Without a route, the kernel would try for minutes.
_CONNECT_SECONDS = 20.0


# The most sockets that one peer opens: for channels, for p2p messages, and for control.
_SOCKETS_OF_A_PEER = CHANNEL_LIMIT + 3


class TcpSetup(NamedTuple):
    """What the engine needs to open further sockets. native/bindings/tcp.cpp reads it."""

    destination: _native.Destination
    tls_key: bytes | None


class _UnreachableError(Exception):
    """All ranks hear of it before any raises."""


def _is_listener(value: object) -> bool:
    match value:
        case [host, port]:
            return addresses.is_address(host) and bool(schema.is_port(port))
    return False


_is_offer = schema.record(
    {
        "links": schema.is_port,
        "ports": lambda ports: ports and schema.list_of(_is_listener)(ports),
        "speeds": schema.list_of(schema.is_speed),
    }
)


def connect_inter_node(
    startup: Startup, inter_node: Collection[int], one_network: bool
) -> tuple[TcpSetup, Network]:
    """Listen, tell all ranks where, and open the first control sockets.

    Returns what the engine needs for the other sockets, and what joins the hosts.
    """
    try:
        own = _interfaces(startup, one_network)
        # A quick peer may open a data socket while this rank still waits for control sockets.
        data_listener = _listen(startup, own, "connector")
        control_listener = _listen(startup, own[:1], "far")
    except (OSError, ValueError, PlaitError) as error:
        startup.rendezvous.exchange({"error": str(error) or repr(error)})
        raise PlaitError(f"rank {startup.rank} cannot use the network: {error}") from None
    acceptor.allow_descriptors(16 * startup.size)  # A few data sockets to every peer.
    offers = startup.rendezvous.exchange(
        {
            "links": control_listener.port,
            "ports": [(each.address, data_listener.port) for each in own],
            "speeds": [each.speed for each in own],
        }
    )
    schema.check(offers, schema.either(schema.is_error, _is_offer))
    for rank, (endpoint, offer) in enumerate(zip(startup.endpoints, offers, strict=True)):
        if schema.is_error(offer):
            raise PeerLostError(f"rank {rank} cannot use the network: {offer['error']}", [rank])
        endpoint.ports = [(host, port) for host, port in offer["ports"]]
        endpoint.token = token_of(startup.key("connector", rank))

    first = set(_native.first_control_peers(startup.rank, startup.size)).intersection(inter_node)
    control_sockets, problem = {}, None
    for peer in sorted(first):
        try:
            # Data sockets open later, in both directions. A firewall must be found out now.
            for address in startup.endpoints[peer].ports:
                _connect(startup, peer, address).close()
            if peer < startup.rank:
                control_sockets[peer] = _open_control(startup, peer, offers[peer]["links"])
        except _UnreachableError as error:
            problem = [str(error), [peer]]
            break
    for rank, found in enumerate(startup.rendezvous.exchange(problem)):
        match found:
            case [str(text), ranks] if schema.are_ranks(ranks, startup.size):
                raise PeerLostError(text, ranks)
        if found is not None:
            raise schema.malformed(rank)
    key, callers = startup.key("far", startup.rank), first - set(control_sockets)
    control_sockets |= sockets.accept_peers(
        control_listener, key, startup.size, callers, startup.deadline, startup.stack
    )
    for peer, connection in control_sockets.items():
        startup.endpoints[peer].control_socket = connection.fileno()
    if startup.settings.encrypt:
        _encrypt(startup, control_sockets)

    speeds = [speed for offer in offers for speed in offer["speeds"] if speed]
    network = Network(
        speed=math.inf if one_network else min(speeds, default=None),
        interfaces=min(len(offer["ports"]) for offer in offers),
        virtual=len({peer_info["machine"] for peer_info in startup.peer_infos}) == 1,
        encrypted=startup.settings.encrypt,
    )
    tls_key = tls.pre_shared_key(startup.key("connector tls", 0)) if network.encrypted else None
    return TcpSetup(data_listener.destination, tls_key), network


def _listen(startup: Startup, own: list[Interface], purpose: str) -> SharedListener:
    hosts, backlog = [each.address for each in own], _SOCKETS_OF_A_PEER * startup.size
    listener = SharedListener(hosts, startup.settings.ports, backlog)
    startup.stack.enter_context(listener)
    listener.expect(token_of(startup.key(purpose, startup.rank)))
    return listener


def _encrypt(startup: Startup, control_sockets: dict[int, socket.socket]) -> None:
    """The higher rank of each pair has called the lower."""
    ends = {}
    for peer, connection in control_sockets.items():
        low, high = sorted((startup.rank, peer))
        session = tls.begin(startup.key(f"control of {high}", low), is_server=startup.rank == low)
        startup.endpoints[peer].control_tls = session
        ends[peer] = session, connection
    tls.finish(ends, startup.deadline)


def _interfaces(startup: Startup, one_network: bool) -> list[Interface]:
    """Loopback if that reaches every rank. Else the user's, or the one towards the rendezvous."""
    try:
        towards = sockets.address_towards(startup.rendezvous.host)
    except OSError:  # A store need not be on the network.
        towards = addresses.LOOPBACK
    chosen = interfaces.choose(startup.settings.interface, towards)
    if one_network:
        inner = [each for each in chosen if addresses.is_loopback(each.address)]
        return inner or [Interface("lo", "::1" if towards == "::1" else addresses.LOOPBACK, None)]
    if any(addresses.is_loopback(each.address) for each in chosen):
        raise ValueError("PLAIT_INTERFACE names loopback, which not all ranks share")
    if chosen or not addresses.is_loopback(towards):
        return chosen or [interfaces.holding(towards)]
    outward = addresses.offer()
    if not outward:
        raise ValueError(
            f"the way to the rendezvous at {startup.rendezvous.host} is loopback, which not all "
            "ranks share. Name an interface in PLAIT_INTERFACE"
        )
    return [interfaces.holding(outward[0])]


def _connect(startup: Startup, peer: int, address: tuple[str, int]) -> socket.socket:
    seconds = min(startup.deadline.left() / 2, _CONNECT_SECONDS)
    connection = startup.stack.enter_context(socket.socket(sockets.family_of(address[0])))
    if error := sockets.connect(
        connection, address, seconds, partial(startup.deadline.wait, peer, connection)
    ):
        raise _UnreachableError(
            f"rank {startup.rank} cannot reach rank {peer} at {address[0]}: {error}. "
            f"If that is the wrong interface, name another in PLAIT_INTERFACE. {FIREWALL_ADVICE}"
        )
    return connection


def _open_control(startup: Startup, peer: int, port: int) -> socket.socket:
    host, _ = startup.endpoints[peer].ports[0]
    connection = _connect(startup, peer, (host, port))
    try:
        sockets.say_hello(connection, startup.key("far", peer), startup.rank, startup.size)
    except OSError:
        raise _UnreachableError(sockets.lost(peer)) from None
    return connection
