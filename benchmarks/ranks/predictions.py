"""Timed and checked calls of given schedules."""

import pickle
import time
from pathlib import Path

import numpy as np

import plait


class Rank:
    """`cases` is a file with a pickled list of schedules, each with its size."""

    def __init__(self, rank: int, size: int, cases: str) -> None:
        self.comm, self.cases = plait.init(), pickle.loads(Path(cases).read_bytes())

    def round(self) -> list[tuple[float, float]]:
        """When each case began and ended.

        Each timed call follows one like it. BBR paces a connection at the rate that it last saw,
        which after a case that a slow link held back is far below that of its own link.
        """
        comm, spans = self.comm, []
        for schedule, nbytes in self.cases:
            name, length = schedule.collective.name, nbytes // 4
            x = np.ones(length // comm.size if name == "all_gather" else length, np.float32)
            out = np.zeros(length, np.float32)
            comm.run(schedule, x, out=out)
            assert (out == (comm.size if name == "all_reduce" else 1)).all()
            comm.barrier()
            start = time.monotonic()
            comm.run(schedule, x, out=out)
            spans.append((start, time.monotonic()))
        return spans

    def close(self) -> None:
        self.comm.close()
