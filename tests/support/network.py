"""What a test can see of a job from outside: the ports that it listens on, and its packets."""

import ctypes
import os
import socket
import struct
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from plait.bootstrap import shared_listener
from tests.support.patching import patch

_ALL_PROTOCOLS, _IPV4 = 0x0003, b"\x08\x00"
_SOL_PACKET, _PACKET_STATISTICS, _SO_RCVBUFFORCE = 263, 6, 33


def tcp_ports(state, pid="self"):
    """The local ports of the sockets in a state, "0A" if they listen, in a process's network."""
    tables = (Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6"))
    lines = [line for each in tables if each.exists() for line in each.read_text().splitlines()[1:]]
    rows = map(str.split, lines)
    return [(int(row[1].rpartition(":")[2], 16), row[9]) for row in rows if row[3] == state]


def own_listening_ports():
    links = set()
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            links.add(os.readlink(f"/proc/self/fd/{fd}"))
    return {port for port, inode in tcp_ports("0A") if f"socket:[{inode}]" in links}


def note_shared_listeners(bound):
    """For a rank: add to the list each host and port that the engine listens on from now on."""
    open_shared = shared_listener._open

    def noting(hosts, *arguments):
        destination = open_shared(hosts, *arguments)
        bound.extend((host, destination.port()) for host in hosts)
        return destination

    patch(shared_listener, "_open", noting)


def note_binds():
    """For a rank: a list that gains each host and port that Python or the engine binds."""

    def hook(event, arguments):
        if event == "socket.bind" and arguments[0].family != socket.AF_UNIX:
            bound.append(arguments[1][:2])

    note_shared_listeners(bound := [])
    sys.addaudithook(hook)
    return bound


def _open_tap(place):
    with open(f"/proc/{place.holder}/ns/net") as network:
        assert not ctypes.CDLL(None).setns(network.fileno(), 0)
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 256 << 20)
    tap.bind(("eth0", _ALL_PROTOCOLS))
    tap.setblocking(False)
    return tap


@contextmanager
def capture(place):
    """Gives a list. After the block it has the bytes of each direction of each TCP connection."""
    with ThreadPoolExecutor(1) as thread:  # Only that thread enters the place.
        tap = thread.submit(_open_tap, place).result()
    flows, segments = [], defaultdict(dict)
    with closing(tap):
        yield flows
        _, dropped = struct.unpack("II", tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        assert not dropped
        with suppress(BlockingIOError):
            while frame := tap.recv(1 << 20):
                if frame[12:14] == _IPV4 and frame[23] == socket.IPPROTO_TCP:
                    segment = frame[14 + 4 * (frame[14] & 15) :]
                    if payload := segment[4 * (segment[12] >> 4) :]:
                        ends, sequence = frame[26:34] + segment[:4], int.from_bytes(segment[4:8])
                        segments[ends].setdefault(sequence, payload)
    flows += map(_join, segments.values())


def _join(segments):
    first, flow = next(iter(segments)), bytearray()
    for start, payload in sorted(((at - first) % (1 << 32), each) for at, each in segments.items()):
        flow[start : start + len(payload)] = payload
    return bytes(flow)
