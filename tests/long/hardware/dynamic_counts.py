"""A dispatch and a combine whose counts and indices are on the device."""

from functools import partial

import torch

from plait.gpu.executor.dynamic_counts import Routing, launch_dynamic, load_helpers
from tests.long.hardware.arrays import Guarded

ROW_ELEMENTS = 515


class RoundTrip:
    """Rows go to random ranks, some more than once, and on return are added up in their places."""

    def __init__(self, draw, case):
        self._case, self._dtype = case, getattr(torch, case.dtype)
        ranks, self._capacity = range(case.ranks), case.elements // ROW_ELEMENTS
        rows = 4 * self._capacity
        counts = draw.integers(0, self._capacity, case.ranks**2).view(case.ranks, -1)
        counts[0, 1], counts[1, 0] = self._capacity, 0
        self._sent = [counts[rank].clone() for rank in ranks]
        self._indices = [draw.integers(0, rows - 1, int(own.sum())) for own in counts]
        tokens = [draw.normal(rows * ROW_ELEMENTS, self._dtype).view(rows, -1) for _ in ranks]
        pieces = [tokens[k][self._indices[k]].split(counts[k].tolist()) for k in ranks]
        self._guarded = []
        for rank, x in enumerate(tokens):
            blank = draw.normal(case.ranks * case.elements, self._dtype)
            inbox = blank.view(case.ranks, self._capacity, -1).clone()
            for peer in ranks:
                inbox[peer, : len(pieces[peer][rank])] = pieces[peer][rank]
            heard = counts[:, rank].clone(memory_format=torch.contiguous_format)
            stale = draw.normal(x.numel(), self._dtype).view_as(x)
            contents = {
                "rows": (x, x),
                "inbox": (blank, inbox),
                "counts": (~heard, heard),
                "result": (stale, _added_up(x, self._indices[rank], stale)),
            }
            self._guarded.append(
                [Guarded(draw, f"rank {rank}'s {name}", *both) for name, both in contents.items()]
            )

    def faults(self):
        return [fault for own in self._guarded for each in own for fault in each.faults()]

    def steps(self, group, candidate):
        """The dispatch and the combine. Each needs a graph of its own.

        They allocate and use PyTorch's kernels. They also end in copies, which streams may put in
        one queue, and so no kernel that a peer waits for can be behind those.
        """
        for kernels in group.kernels:
            load_helpers(kernels, self._case.dtype)
        return [
            partial(self._launch, group, combines, *group.prepare(self._case, candidate))
            for combines in (False, True)
        ]

    def _launch(self, group, combines, launches, stamp, rank):
        rows, inbox, heard, result = (each.data for each in self._guarded[rank])
        sent, heard = self._sent[rank], heard.view(torch.int64)
        counts = (heard, sent) if combines else (sent, heard)
        arrays = (inbox, result) if combines else (rows, inbox)
        shape = self._case.dtype, self._capacity, ROW_ELEMENTS * self._case.itemsize
        routing = Routing(combines, *shape, *counts, self._indices[rank])
        launch_dynamic(group.kernels[rank], launches[rank], routing, *arrays, lambda: stamp)


def _added_up(x, indices, unchanged):
    """Each row is added to itself as often as it was sent, in float32."""
    times = torch.bincount(indices, minlength=len(x))[:, None]
    total = x.float()
    for copy in range(1, int(times.max())):
        total = torch.where(times > copy, total + x.float(), total)
    return torch.where(times > 0, total.to(x.dtype), unchanged)
