"""Which addresses this host has, and by which of them other hosts may reach it."""

import re
import socket
from collections.abc import Collection, Iterable
from contextlib import suppress

from plait.bootstrap.sockets import address_towards, family_of, look_up
from plait.topology import discovery, interfaces

LOOPBACK = "127.0.0.1"

# Bridges that lead to a host's own containers and machines, with the same subnet on every host.
_INWARD = ("docker", "br-", "virbr", "cni", "podman", "lxc", "lxd")
_WHERE_WILDCARDS_LEAD = {"0.0.0.0": LOOPBACK, "::": "::1"}
# An interface may follow an IPv6 address. Its name has at most 15 characters.
_ZONED = re.compile(r"[^%]*|[^%]*:[^%]*%(?!.{16})[\w-]+(?:\.[\w-]+)*", re.ASCII)
_MAX_OFFERED = 8  # A launcher's store takes only short values.
# Reserved for documentation, so only a default route leads there.
_FAR_AWAY = ("203.0.113.1", "2001:db8:ffff::1")


def network() -> str:
    """The same for processes that share a loopback interface."""
    return f"{discovery.machine_id()} {discovery.network_id()}"


def resolve(host: str) -> list[str]:
    if "%" in host and is_address(host):  # The answer would lose the interface.
        return [host]
    found = (str(entry[4][0]) for entry in look_up(host))
    return list(dict.fromkeys(_WHERE_WILDCARDS_LEAD.get(address, address) for address in found))


def plain(address: str) -> str:
    """Without the prefix that IPv4 addresses have on an IPv6 socket."""
    return address.removeprefix("::ffff:") if "." in address else address


def is_address(text: object) -> bool:
    if isinstance(text, str) and _ZONED.fullmatch(text):
        with suppress(OSError, ValueError):
            socket.inet_pton(family_of(text), text.partition("%")[0])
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


def offer(preferred: Collection[str] = ()) -> list[str]:
    """This host's outside addresses: first of `preferred` interfaces, then of its default route."""
    default = set(map(_source, _FAR_AWAY))
    found = sorted(
        interfaces.find_all(),
        key=lambda each: (
            each.name not in preferred and each.address not in preferred,
            each.name.startswith(_INWARD),
            ":" in each.address,
            each.address not in default,
        ),
    )
    outside = (each.address for each in found if not each.address.startswith("fe80:"))
    return [address for address in outside if not is_loopback(address)][:_MAX_OFFERED]


def all_own() -> list[str]:
    """The addresses on which this host can listen, apart from those of IPv6 that are link-local."""
    found = dict.fromkeys([LOOPBACK, *(each.address for each in interfaces.find_all())])
    return [address for address in found if not address.startswith("fe80:") and _binds(address)]


def _binds(address: str) -> bool:
    """An IPv6 address does not while Linux checks whether another host has it."""
    with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.bind((address, 0))
        return True
    return False


def choose(offered: list[str]) -> list[str]:
    """Of another host's addresses, those worth trying from here, the likeliest first.

    One that this host has too, such as docker0's, would lead back here.
    """
    usable = [address for address in offered if has_route(address) and not is_own(address)]
    inward = {each.address for each in interfaces.find_all() if each.name.startswith(_INWARD)}
    return sorted(usable, key=lambda a: (_source(a) in inward, not _is_neighbour(a)))


def _is_neighbour(address: str) -> bool:
    """Whether it is reached without a gateway. No packet is sent."""
    with suppress(OSError), socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_DONTROUTE, 1)
        probe.connect((address, 1))
        return probe.family == socket.AF_INET  # IPv6 ignores the option.
    return False
