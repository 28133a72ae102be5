"""Ranks that share a device and a process, each with its own peer memory and kernels."""

import threading
from contextlib import contextmanager
from itertools import count

from plait.gpu import layout
from plait.gpu.executor.kernels import Kernels, stamp_of
from tests.long.hardware import cases


class Stalled(Exception):
    """The timer has stopped the kernels. The group is of no more use."""


class Group:
    """`misdirect` changes a rank's list of the ranks' addresses, to plant a fault."""

    def __init__(self, streams, ranks, misdirect=lambda rank, addresses: addresses):
        self.streams, self.ranks, self.timeout = streams, ranks, streams.timeout
        device, topology = streams.device, cases.topology(ranks)
        blocks = cases.block_budget(streams.multiprocessors, ranks)
        memories = [device.allocate(layout.memory_bytes(ranks)) for _ in range(ranks)]
        addresses = [memory.own.data_ptr() for memory in memories]
        self.kernels = [
            Kernels(device, rank, topology, memory, misdirect(rank, addresses), blocks)
            for rank, memory in enumerate(memories)
        ]
        self._sequence = count(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()
        for kernels in self.kernels:
            kernels.memory.close()

    def prepare(self, case, candidate):
        """Each rank's launch, and a stamp for them."""
        launches = [
            kernels.prepare(candidate, case.longest, case.arithmetic, case.lengths)
            for kernels in self.kernels
        ]
        for kernels, launch in zip(self.kernels, launches, strict=True):
            kernels.upload(launch)  # Or else a graph would have the copy, and time it.
        return launches, stamp_of(next(self._sequence), launches[0].digest)

    def step(self, case, candidate, arrays, prepared=None):
        """The step that makes the call. Its kernels are loaded now."""
        launches, stamp = prepared or self.prepare(case, candidate)
        arguments = [
            (launch, stamp, arrays.sources[rank], arrays.targets[rank], *_lengths(case, rank))
            for rank, launch in enumerate(launches)
        ]
        return lambda rank: self.kernels[rank].run(*arguments[rank])

    def run(self, steps):
        with self._timer():
            self.streams.run(self.ranks, [self._or_stop(step) for step in steps])

    def capture(self, steps):
        return self.streams.capture(self.ranks, [self._or_stop(step) for step in steps])

    def replay(self, graphs):
        with self._timer():
            return self.streams.replay(graphs)

    def _or_stop(self, step):
        """A rank that raises would leave the others spinning."""

        def guarded(rank):
            try:
                step(rank)
            except BaseException:
                self._stop()
                raise

        return guarded

    @contextmanager
    def _timer(self):
        waits = []

        def expire():
            waits.extend(self._waits())
            self._stop()

        timer = threading.Timer(self.timeout, expire)
        timer.start()
        try:
            yield
        except BaseException:
            self._stop()
            raise
        finally:
            timer.cancel()
            timer.join()
        if self.kernels[0].status[layout.STOP // 8]:
            raise Stalled("; ".join([f"stopped after {self.timeout:g} s", *waits]))

    def _waits(self):
        """From the blocks' reports, whose lowest bits are one more than the peer's number."""
        for kernels in self.kernels:
            words = kernels.status[layout.REPORTS // 8 : layout.ERROR_CODES // 8]
            reports = words[:: layout.REPORT_BYTES // 8].tolist()
            if peers := sorted({(report & 0xFF) - 1 for report in reports if report}):
                yield f"rank {kernels.rank} waited for {peers}"

    def _stop(self):
        for kernels in self.kernels:
            kernels.stop()


def _lengths(case, rank):
    """The longest block that the rank knows of, and the kernel's arguments for lengths."""
    if not case.has_counts:
        return case.longest, case.longest
    blocks, contract = range(case.ranks), case.contract
    if case.collective == "all_to_all":
        blocks = [*contract.input_blocks(rank), *contract.output_blocks(rank)]
    lengths = [case.block_bytes(block) for block in blocks]
    return max(lengths), *lengths
