"""Every collective on arrays that already exist, and how far resident memory rises."""

from pathlib import Path

import numpy as np

import plait


def status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def expect(x: np.ndarray, *values: int) -> None:
    """Equal parts of `x` hold these values. A comparison would allocate; min and max do not."""
    for part, value in zip(x.reshape(len(values), -1), values, strict=True):
        if not part.min() == part.max() == value:
            raise AssertionError(f"expected {value}, found {part.min()} to {part.max()}")


class Rank:
    def __init__(self, rank: int, size: int, largest: str) -> None:
        self.x, self.out = (np.ones(int(largest) // 4, np.float32) for _ in range(2))
        # VmRSS and its peak, VmHWM, count each shared page in full in every rank that touches it.
        self.baseline = status_bytes("VmRSS")
        self.comm = plait.init()

    def extra(self) -> int:
        return status_bytes("VmHWM") - self.baseline

    def exercise(self, nbytes: int) -> int:
        """Run everything with `nbytes` in the larger of a call's arrays; return the peak so far."""
        comm, rank, size = self.comm, self.comm.rank, self.comm.size
        share = max(1, nbytes // 4 // size)
        x, out = self.x[: share * size], self.out[: share * size]
        everyone = range(1, size + 1)
        total, left = sum(everyone), (rank - 1) % size

        x.fill(rank + 1)
        expect(comm.all_reduce(x, out=out), total)
        expect(comm.all_gather(x[:share], out=out), *everyone)
        expect(comm.reduce_scatter(x, out=out[:share]), total)
        expect(comm.all_to_all(x, out=out), *everyone)
        expect(comm.scatter(x if rank == 1 else None, 1, out=out[:share]), 2)
        comm.sendrecv(x, (rank + 1) % size, out, left)
        expect(out, left + 1)
        comm.gather(x[:share], 0, out=out if rank == 0 else None)
        if rank == 0:
            expect(out, *everyone)
        comm.reduce(x, 0)
        expect(x, total if rank == 0 else rank + 1)
        expect(comm.broadcast(x, 0), total)
        expect(comm.all_reduce(x), total * size)
        expect(comm.all_reduce(x, async_op=True).wait(), total * size**2)
        expect(comm.all_reduce(x[::2]), total * size**3)
        comm.barrier()
        return self.extra()

    def close(self) -> None:
        self.comm.close()
