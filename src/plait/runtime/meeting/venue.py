"""Where rank 0 listens, and where the other ranks look for it."""

import errno
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from plait.runtime import sockets
from plait.runtime.meeting import addresses
from plait.runtime.meeting.addresses import LOOPBACK

EVERYWHERE = ""


@dataclass
class Venue:
    """`hosts` are names or addresses of rank 0's host. It takes the first of `ports` that is free.

    `one_host` says that every rank is on that host and, as far as can be told, shares its loopback.
    """

    hosts: Sequence[str]
    ports: Sequence[int]
    one_host: bool
    description: str

    def listen(self) -> socket.socket:
        address = self._address_to_bind()
        for port in self.ports[:-1]:
            try:
                return listen(address, port)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        return listen(address, self.ports[-1])

    def _address_to_bind(self) -> str:
        host = self.hosts[0]
        if host == EVERYWHERE:
            return host
        found = addresses.resolve(host)
        own = [address for address in found if addresses.is_own(address)]
        if self.one_host and own:
            return _inside(own[0])
        if addresses.is_address(host) or host.lower().split(".")[0] in _LOOPBACK_NAMES:
            return found[0]
        # Other hosts may resolve a name differently: Debian maps a host's own to 127.0.1.1, and a
        # service's name may stand for an address that is translated on the way.
        return (
            own[0]
            if own == found and len(own) == 1 and not addresses.is_loopback(own[0])
            else EVERYWHERE
        )

    def doors(self) -> list[tuple[str, int]]:
        found = [address for host in self.hosts for address in addresses.resolve(host)]
        # Launchers' word on who is local may differ between ranks, so both ways are tried.
        inside = [_inside(a) for a in found if self.one_host and addresses.is_own(a)]
        return [(a, port) for port in self.ports for a in dict.fromkeys(inside + found)]


_LOOPBACK_NAMES = ("localhost", "localhost4", "localhost6", "ip6-localhost", "ip6-loopback")


def _inside(address: str) -> str:
    return address if addresses.is_loopback(address) else LOOPBACK


def listen(address: str, port: int) -> socket.socket:
    if address != EVERYWHERE:
        return sockets.listen(address, port)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        (address, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )
