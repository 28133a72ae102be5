"""Meets with a fault, and notes when. Times are CLOCK_MONOTONIC, which all processes share."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import plait
import plait.runtime.startup
from ranks.memory import expect

Times = dict[str, float]
Ready = Callable[[], None]

_successors: list[plait.Communicator] = []  # To close one would compete with ranks still timed.


def mismatch(comm: plait.Communicator, ready: Ready, how: str) -> Times:
    comm.all_reduce(x := np.zeros(1024, np.float32))
    ready()
    comm.barrier()
    called = time.monotonic()
    try:
        if how == "length":
            comm.all_reduce(x[: 512 if comm.rank == 0 else None])
        else:  # Nobody is the root, so nobody sends a header.
            comm.broadcast(x, (comm.rank + 1) % comm.size)
    except plait.MismatchError:
        return {"called": called, "raised": time.monotonic()}
    raise AssertionError("the mismatched call returned")


def loss(comm: plait.Communicator, ready: Ready, nbytes: int) -> Times:
    comm.all_reduce(x := np.zeros(nbytes // 4, np.float32))
    comm.barrier()
    ready()
    try:
        while True:
            comm.all_reduce(x)
    except plait.PeerLostError:
        return {"raised": time.monotonic()}


def shrink(comm: plait.Communicator, ready: Ready, nbytes: int) -> Times:
    x = np.ones(nbytes // 4, np.float32)
    called = loss(comm, ready, nbytes)["raised"]
    rest = comm.shrink()
    _successors.append(rest)
    shrunk = time.monotonic()
    rest.all_reduce(x)
    summed = time.monotonic()
    expect(x, comm.size - 1)
    return {"called": called, "shrunk": shrunk, "summed": summed}


TRIALS = {trial.__name__: trial for trial in (mismatch, loss, shrink)}


def _child(pipe: Connection, trial: str, argument: object) -> None:
    comm = plait.init()
    pipe.send(TRIALS[trial](comm, lambda: pipe.send(None), argument))
    signal.pause()  # By leaving, it would give the others a second way to find out.


class Rank:
    """The rank of each trial is a new child, so this process outlives those that are killed."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.child = rank, None

    def begin(self, trial: str, argument: object) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe(duplex=False)
        self.child = context.Process(target=_child, args=(theirs, trial, argument), daemon=True)
        with theirs:
            self.child.start()
        self._hear()

    def outcome(self, victim: int | None = None) -> Times:
        if self.rank != victim:
            return self._hear()
        killed = time.monotonic()
        os.kill(self.child.pid, signal.SIGKILL)
        return {"killed": killed}

    def _hear(self) -> Any:
        try:
            return self.pipe.recv()
        except EOFError:  # A second traceback would only push the child's out of the report.
            self.child.join()
            sys.exit(f"rank {self.rank} ended with the status {self.child.exitcode}")

    def close(self) -> None:
        if self.child:
            self.child.kill()
            self.child.join()
            self.pipe.close()
            self.child = None
