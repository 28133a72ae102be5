"""Which addresses this host has, and by which of them other hosts may reach it."""

import fcntl
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from plait.runtime.sockets import address_towards
from plait.topology import discovery

LOOPBACK = "127.0.0.1"

_SIOCGIFADDR = 0x8915
_MOST_OFFERED = 8  # A launcher's store takes only short values.
# Reserved for documentation, so only a default route leads there.
_FAR_AWAY = ("203.0.113.1", "2001:db8:ffff::1")


def network() -> str:
    """The same for processes that share a loopback interface."""
    return f"{discovery.machine_id()} {discovery.network_id()}"


def resolve(host: str) -> list[str]:
    if is_address(host):
        return [host]
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def plain(address: str) -> str:
    """Without the prefix that IPv4 addresses have on an IPv6 socket."""
    return address.removeprefix("::ffff:") if "." in address else address


def is_address(text: object) -> bool:
    if isinstance(text, str):
        with suppress(OSError, ValueError):
            socket.inet_pton(_family(text), text.partition("%")[0])
            return True
    return False


def is_loopback(address: str) -> bool:
    return address == "::1" or address.startswith("127.")


def is_own(address: str) -> bool:
    return is_loopback(address) or _source(address) == address.partition("%")[0]


def has_route(address: str) -> bool:
    return _source(address) is not None


def _source(address: str) -> str | None:
    with suppress(OSError):
        return address_towards(address)
    return None


def first_outside(addresses: Iterable[object]) -> str | None:
    """Of those that ranks used for one host, one that means the same to all."""
    return next((str(a) for a in addresses if is_address(a) and not is_loopback(str(a))), None)


def offer() -> list[str]:
    """This host's outside addresses, the likeliest first: its name's, then its default route's."""
    likely: list[str] = []
    with suppress(OSError, UnicodeError):
        likely += filter(is_own, resolve(socket.gethostname()))
    likely += filter(None, map(_source, _FAR_AWAY))
    every = dict.fromkeys([*likely, *_of_interfaces()])
    return [a for a in every if not is_loopback(a) and not a.startswith("fe80:")][:_MOST_OFFERED]


def choose(offered: list[str]) -> list[str]:
    """Of another host's addresses, those worth trying from here, the likeliest first.

    One that this host has too, such as docker0's, would lead back here.
    """
    usable = [address for address in offered if has_route(address) and not is_own(address)]
    return sorted(usable, key=lambda address: not _is_neighbour(address))


def _is_neighbour(address: str) -> bool:
    """Whether it is reached without a gateway. No packet is sent."""
    with suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_DONTROUTE, 1)
        probe.connect((address, 1))
        return probe.family == socket.AF_INET  # IPv6 ignores the option.
    return False


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _of_interfaces() -> list[str]:
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no IPv4 address.
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                found.append(socket.inet_ntoa(answer[20:24]))
    with suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            found.append(socket.inet_ntop(socket.AF_INET6, bytes.fromhex(line.split()[0])))
    return found
