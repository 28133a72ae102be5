"""Makes groups: one after another, or many that live at once."""

import os
import resource
import time

import numpy as np

from ranks import libraries


class Rank:
    def __init__(self, rank: int, size: int, library: str, descriptors: str = "") -> None:
        if descriptors:
            resource.setrlimit(resource.RLIMIT_NOFILE, (int(descriptors),) * 2)
        self.size, self.groups = size, []
        if library == "mpi":
            self.library = libraries.Mpi()
            self.split, self.end = self.library.mpi.COMM_WORLD.Split, "Free"
        else:
            self.library = libraries.Plait()
            self.split, self.end = self.library.comm.split, "close"

    def burst(self, _: int, form: str, calls: int, batches: int) -> list[tuple[int, int]]:
        """The form is "split", or "split and close"."""
        spans = []
        for _ in range(batches):
            self.library.barrier()
            start = time.monotonic_ns()
            if form == "split":
                self.groups = [self.split(0) for _ in range(calls)]
            else:
                for _ in range(calls):
                    getattr(self.split(0), self.end)()
            spans.append((start, time.monotonic_ns()))
            while self.groups:
                getattr(self.groups.pop(), self.end)()
        return spans

    def make(self, count: int) -> None:
        self.groups += [self.split(0) for _ in range(count)]

    def use(self, nbytes: int) -> None:
        """An all-reduce on the world, and on every group."""
        from ranks.memory import expect  # It imports Plait, which an MPI's ranks lack.

        x = np.empty(nbytes // 4, np.float32)
        for group in [self.library.comm, *self.groups]:
            for _ in range(3):
                x.fill(1)
                expect(group.all_reduce(x), self.size)

    def held(self) -> tuple[int, int]:
        """Resident bytes, with each shared page in full, and descriptors."""
        from ranks.memory import status_bytes

        return status_bytes("VmRSS"), len(os.listdir("/proc/self/fd"))

    def close(self) -> None:
        self.library.close()
