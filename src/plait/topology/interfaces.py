"""This process's network interfaces, their addresses and their speeds."""

import ctypes
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_IFF_UP = 1
_SIOCETHTOOL = 0x8946
_ETHTOOL_GSET = 1
_ETHTOOL_CMD = struct.Struct("I8xH14xH14x")  # The command, and the speed's low and high halves.
_IFREQ = struct.Struct("16sP16x")
_UNKNOWN_SPEEDS = (0, 0xFFFF, 0xFFFF_FFFF)

# Where the address lies in a sockaddr of each family, and its length.
_ADDRESS_BYTES: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class Interface(NamedTuple):
    """One numeric address of an interface. The speed is in bits a second, if the driver says."""

    name: str
    address: str
    speed: float | None


def find_all() -> list[Interface]:
    """The interfaces that are up, once for each of their addresses."""
    found = list(_addresses())
    speeds = {name: _speed(name) for name in {name for name, _ in found}}
    return [Interface(name, str(address), speeds[name]) for name, address in found]


def holding(address: str) -> Interface:
    """The interface with this address, or a nameless one."""
    wanted = _parse(address)
    for name, own in _addresses():
        if own == wanted:
            return Interface(name, str(own), _speed(name))
    return Interface("", address, None)


def choose(names: Sequence[str], like: str) -> list[Interface]:
    """An interface for each name or address, with an address of the family of `like` if it has one.

    A link-local IPv6 address will not do, because its scope means nothing on another host.
    """
    usable = [(name, a) for name, a in _addresses() if a.version == 4 or not a.is_link_local]
    model = _parse(like)
    version = model.version if model else 4
    chosen = []
    for wanted in names:
        as_address = _parse(wanted)
        matches = [(name, a) for name, a in usable if name == wanted or a == as_address]
        if not matches:
            good = ", ".join(f"{name} ({address})" for name, address in usable) or "none"
            raise ValueError(
                f"PLAIT_INTERFACE names {wanted!r}, which {_trouble(wanted)}. "
                f"The usable interfaces are: {good}"
            )
        name, address = min(matches, key=lambda match: match[1].version != version)
        chosen.append(Interface(name, str(address), _speed(name)))
    return chosen


def _trouble(name: str) -> str:
    try:
        socket.if_nametoindex(name)
    except (OSError, ValueError):
        return "is neither an interface nor a usable address of this host"
    return "is down or has no usable address"


def _parse(text: str) -> _Address | None:
    try:
        address = ipaddress.ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


class _Entry(ctypes.Structure):
    """The leading fields of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def _addresses() -> Iterator[tuple[str, _Address]]:
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)) != 0:  # A sandbox may deny netlink.
        return
    try:
        place = first.value
        while place:
            entry = _Entry.from_address(place)
            place = entry.next
            if not (entry.flags & _IFF_UP and entry.address):
                continue
            if where := _ADDRESS_BYTES.get(ctypes.c_ushort.from_address(entry.address).value):
                packed = ctypes.string_at(entry.address + where[0], where[1])
                yield os.fsdecode(entry.name), ipaddress.ip_address(packed)
    finally:
        libc.freeifaddrs(first)


def _speed(name: str) -> float | None:
    """From the driver, because /sys/class/net may belong to another network namespace."""
    import fcntl  # Windows has none, and `plait explain` imports this module.

    command = ctypes.create_string_buffer(_ETHTOOL_CMD.pack(_ETHTOOL_GSET, 0, 0))
    request = _IFREQ.pack(os.fsencode(name), ctypes.addressof(command))
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
            fcntl.ioctl(handle, _SIOCETHTOOL, request)
    except OSError:
        return None
    _, low, high = _ETHTOOL_CMD.unpack_from(command)
    megabits = high << 16 | low
    return None if megabits in _UNKNOWN_SPEEDS else megabits * 1e6
