"""Where rank 0 listens, and where the other ranks look for it."""

import errno
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

from plait.bootstrap import addresses, sockets
from plait.bootstrap.acceptor import ROOM_FOR_STRANGERS
from plait.bootstrap.addresses import LOOPBACK
from plait.bootstrap.deadline import Deadline
from plait.bootstrap.macs import mac
from plait.bootstrap.shared_listener import SharedListener, name_ports
from plait.bootstrap.sockets import QUIET_PORTS
from plait.errors import PlaitError

EVERYWHERE = ""

_LOOPBACK_NAMES = ("localhost", "localhost4", "localhost6", "ip6-localhost", "ip6-loopback")


class RootAddress(NamedTuple):
    """Rank 0 binds the first of `hosts`, at the first of `ports` that is free. Others try all."""

    hosts: Sequence[str]
    ports: Sequence[int]
    description: str
    advice: str = ""
    name: str = ""  # Tells this job from others that may have taken one of the ports.
    # The ports are of PLAIT_PORTS, and serve the process's other needs too.
    is_shared: bool = False

    def listen(self) -> socket.socket:
        for port in self.ports[:-1]:
            try:
                return _listen(self.hosts[0], port)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        return _listen(self.hosts[0], self.ports[-1])

    def socket_addresses(self) -> list[tuple[str, int]]:
        found = dict.fromkeys(address for host in self.hosts for address in _known_yet(host))
        return [(address, port) for port in self.ports for address in found]


def named(
    host: str, port: int, rank: int, local: str | None, is_confined: bool, deadline: Deadline
) -> RootAddress:
    """The user's. `local` is the launcher's variable that puts all ranks on one host, if any."""
    description = f"MASTER_ADDR={host} and MASTER_PORT={port}"
    if ":" in host and not addresses.is_address(host):
        raise ValueError(f"MASTER_ADDR must be a name or an address with no port, not {host!r}")
    if addresses.is_loopback(host) or host.lower().partition(".")[0] in _LOOPBACK_NAMES:
        return RootAddress([host], [port], description)
    try:
        while not (found := _known_yet(host)) and not (rank or is_confined):
            deadline.attend([], f" at {description} (that name does not resolve)")
            time.sleep(0.1)
    except PlaitError:  # A StallError is an OSError too.
        raise
    except (OSError, UnicodeError):  # The same failure comes again, where it is reported.
        return RootAddress([host], [port], description)
    own = [address for address in found if addresses.is_own(address)]
    if rank and local and found and not own:
        advice = f". {local} says that all ranks share a host: unset it if they share no loopback"
        return RootAddress([host], [port], description, advice)
    if rank:
        return RootAddress([LOOPBACK, host] if local else [host], [port], description)
    if is_confined and (own or not found):
        return RootAddress([LOOPBACK], [port], description)
    if addresses.is_address(host) or (len(found) == 1 and addresses.first_outside(own)):
        return RootAddress([host], [port], description)
    # Other hosts may resolve the name differently: Debian maps a host's own to 127.0.1.1.
    return RootAddress([EVERYWHERE if own else host], [port], description)


def for_job(job: str, hosts: Sequence[str], place: str, allowed: Sequence[int]) -> RootAddress:
    """For ranks that all know the job's name, but have no way to tell each other a port.

    Of three ports that follow from the name, one is nearly sure to be free. With PLAIT_PORTS, which
    is `allowed`, rank 0 may already have any of those.
    """
    digests = (mac(b"", b"plait port", job.encode(), bytes([n])) for n in range(3))
    ports = allowed or [QUIET_PORTS[int.from_bytes(each) % len(QUIET_PORTS)] for each in digests]
    numbers = name_ports(ports) if allowed else " or ".join(map(str, ports))
    return RootAddress(
        hosts, ports, f"port {numbers} of {place}", name=job, is_shared=bool(allowed)
    )


def listen_shared(hosts: Sequence[str], ports: Sequence[int], size: int) -> SharedListener:
    """For the rendezvous of `size` ranks. `hosts` are numeric, or EVERYWHERE.

    That is each address by itself. Linux lets no wildcard have the same port as a single address.
    """
    hosts = addresses.all_own() if EVERYWHERE in hosts else hosts
    return SharedListener(hosts, ports, size + ROOM_FOR_STRANGERS)


def reserve() -> socket.socket:
    """Keeps a port from being given to others, on any address. It does not listen."""
    holder = socket.socket(_widest_family())
    if holder.family == socket.AF_INET6:
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((EVERYWHERE, 0))
    return holder


def _widest_family() -> socket.AddressFamily:
    return socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET


def _listen(host: str, port: int) -> socket.socket:
    if host != EVERYWHERE:
        return sockets.listen(host, port)
    family = _widest_family()
    both = family == socket.AF_INET6
    return socket.create_server(
        (host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


def _known_yet(host: str) -> list[str]:
    try:
        return addresses.resolve(host)
    except socket.gaierror as error:
        # Kubernetes has no name for a pod until it is up.
        if error.errno not in (socket.EAI_AGAIN, socket.EAI_NONAME, socket.EAI_NODATA):
            raise
        return []
