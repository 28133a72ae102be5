"""Plain TCP: each rank has one connection to the next, round a ring."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

PORT = 5201  # Free, because every rank has a new network to itself.


class Rank:
    def __init__(self, rank: int, size: int, *addresses: str) -> None:
        self.next = addresses[(rank + 1) % size]
        self.listener = socket.create_server((addresses[rank], PORT))
        self.thread = ThreadPoolExecutor(1)

    def connect(self) -> None:
        self.outward = socket.create_connection((self.next, PORT))
        self.inward = self.listener.accept()[0]

    def exchange(self, nbytes: int) -> tuple[int, int]:
        """Send and receive at once, as the hosts of an all-reduce do; when it began and ended."""
        payload, room = bytes(nbytes), bytearray(1 << 20)
        start = time.monotonic_ns()
        sending = self.thread.submit(self.outward.sendall, payload)
        while nbytes:
            if not (received := self.inward.recv_into(room, min(nbytes, len(room)))):
                raise EOFError
            nbytes -= received
        sending.result()
        return start, time.monotonic_ns()

    def close(self) -> None:
        self.listener.close()
