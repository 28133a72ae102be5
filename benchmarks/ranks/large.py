"""All-reduces too long for any cache or for 32-bit sizes, with every element checked; and rest."""

import time

import numpy as np

import plait

BLOCK = 1 << 20  # Elements. Sums of this size stay below 2**24, so float32 holds them exactly.


class Rank:
    def __init__(self, rank: int, size: int) -> None:
        self.comm = plait.init()

    def all_reduce(self, nbytes: int) -> dict[str, float]:
        rank, size = self.comm.rank, self.comm.size
        x = np.empty(nbytes // 4, np.float32)
        blocks, ramp = x.reshape(-1, BLOCK), np.arange(BLOCK, dtype=np.float32)
        # No two blocks are alike, so an offset that wraps around shows.
        for index, block in enumerate(blocks):
            block[:] = (ramp + index) * (rank + 1)
        self.comm.barrier()
        start = time.perf_counter()
        self.comm.all_reduce(x)
        seconds = time.perf_counter() - start
        factor = size * (size + 1) // 2
        wrong = sum(int((block != (ramp + i) * factor).sum()) for i, block in enumerate(blocks))
        return {"seconds": seconds, "wrong": wrong}

    def rest(self, seconds: float) -> float:
        """The share of a core that this process uses meanwhile, its progress thread included."""
        self.comm.barrier(async_op=True).wait()
        start = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - start) / seconds

    def close(self) -> None:
        self.comm.close()
