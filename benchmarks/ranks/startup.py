"""The first moments of a fresh process. Nothing that Plait needs is loaded beforehand."""

import time


class Rank:
    def __init__(self, rank: int, size: int) -> None:
        self.times = [time.monotonic()]
        import numpy as np

        import plait

        self.times.append(time.monotonic())
        self.comm = plait.init()
        self.times.append(time.monotonic())
        x = self.comm.all_reduce(np.ones(1000, np.float32))
        self.times.append(time.monotonic())
        if not (x == size).all():
            raise AssertionError("the first all-reduce is wrong")

    def moments(self) -> list[float]:
        """The start, then the ends of the imports, of `init` and of the all-reduce."""
        return self.times

    def close(self) -> None:
        self.comm.close()
