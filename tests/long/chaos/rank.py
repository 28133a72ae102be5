"""One rank: make checked calls, shrink after each error, and set off its own fault."""

import ctypes
import os
import signal
import time
from itertools import count

import numpy as np

import plait
from tests.long.chaos import calls
from tests.long.chaos.script import CALLS_IN_A_PASS
from tests.support import job

# The round's orders. All ranks follow the lowest that any of them has seen.
WAIT, WORK, REST, LEAVE = range(4)

EXIT_STATUS = 7

_REST_SECONDS = 0.04
_MAX_PENDING = 3


def signal_after(seconds, number):
    """The kernel's timer strikes anywhere, even in native code that holds the GIL."""
    library, timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
    event = (ctypes.c_int * 16)(0, 0, number)  # A sigevent, in which SIGEV_SIGNAL is 0.
    once = (ctypes.c_long * 4)(0, 0, *divmod(max(int(seconds * 1e9), 1), 10**9))
    failed = library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer))
    if failed or library.timer_settime(timer, 0, once, None):
        raise OSError(ctypes.get_errno(), "cannot set a timer")


class Rank:
    def __init__(self, script, rank, pace, log, orders):
        self.script, self.rank, self.pace, self.log, self.orders = script, rank, pace, log, orders
        self.fault = next((fault for fault in script.faults if fault.victim == rank), None)
        self.kinds = calls.repertoire(script.seed)
        self.lineage = (tuple(range(script.size)),)
        self.calls_made = 0
        self.unfinished = []
        self.since = 0.0

    def run(self):
        while self.orders[0] == WAIT:
            time.sleep(0.005)
        try:
            self.begin("init")
            comm = plait.init()
            while not self.use(comm):
                comm = self.shrink(comm)
        except plait.PlaitError as error:
            self.report("gave up", error)
        self.check_inputs()

    def use(self, comm):
        """Returns whether the round is over."""
        self.note("joined")
        try:
            order, numbers = WORK, count()
            while order != LEAVE:
                self.since = time.monotonic()
                if order == WORK:
                    self.make_a_pass(comm, numbers)
                else:
                    time.sleep(_REST_SECONDS)
                order = self.call_the_roll(comm)
            self.since = time.monotonic()  # The oracle counts this rank as gone from here on.
            comm.close()
        except plait.PlaitError as error:
            self.report("error", error)
            self.salvage()
            if self.orders[0] != LEAVE:
                return False
        self.note("closed")
        return True

    def make_a_pass(self, comm, numbers):
        for _ in range(CALLS_IN_A_PASS):
            label = f"{self.script.seed}.{len(self.lineage)}.{next(numbers)}"
            call = self.perhaps_distort(calls.choose(self.kinds, label, comm.size), comm.size)
            attempt = calls.Attempt(comm, call, self.complain)
            self.unfinished.append(attempt)
            self.arm("call")
            self.calls_made += 1
            attempt.start()
            if not call.async_op or len(self.unfinished) > _MAX_PENDING:
                self.finish_all()
        self.finish_all()

    def finish_all(self):
        while self.unfinished:
            self.unfinished[-1].finish()
            self.unfinished.pop()

    def call_the_roll(self, comm):
        """Each rank hears from each other directly, so no mismatch can get past this."""
        roll = comm.all_gather(np.array([[self.rank, self.orders[0]]]), algorithm="direct")
        if tuple(roll[:, 0]) != self.lineage[-1]:
            self.complain("result", f"the roll call found {roll[:, 0]}")
        self.note("worked")
        return roll[:, 1].min()

    def salvage(self):
        """A call that returns must be right, even if one beside it has failed."""
        for attempt in self.unfinished:
            try:
                if attempt.is_started:
                    attempt.finish()
            except plait.PlaitError:
                attempt.check_input()

    def shrink(self, comm):
        self.begin("shrink")
        # No rank of this test is ever too late, so one that is dropped for that is a finding.
        comm = comm.shrink(timeout=2 * self.script.deadline * self.pace)
        self.lineage += (tuple(self.lineage[-1][rank] for rank in comm.parent_ranks),)
        self.check_inputs()
        return comm

    def check_inputs(self):
        while self.unfinished:
            self.unfinished.pop().check_input()

    def begin(self, step):
        self.since = time.monotonic()
        self.note(step)
        self.arm(step)

    def is_due(self, moment):
        fault = self.fault
        return fault and fault.moment == moment and self.calls_made >= fault.number

    def perhaps_distort(self, call, size):
        # A collective in place of p2p would be a deadlock of the program's own making.
        if not self.is_due("call") or self.fault.kind != "mismatch" or call.name in calls.P2P:
            return call
        self.fault = None
        if size == 1:
            self.note("spared")
            return call
        other = calls.distort(call, size)
        self.note("struck", kind="mismatch", text=f"{other} for {call}")
        return other

    def arm(self, moment):
        if not self.is_due(moment) or self.fault.kind == "mismatch":
            return
        fault, self.fault = self.fault, None
        delay, length = fault.delay * self.pace, fault.length * self.pace
        handlers = {
            "exit": lambda *_: os._exit(EXIT_STATUS),
            "sleep": lambda *_: time.sleep(length),
            "gil": lambda *_: job.hold_the_gil(length),
        }
        self.note("struck", after=delay, kind=fault.kind)
        if fault.kind in handlers:
            signal.signal(signal.SIGALRM, handlers[fault.kind])
            signal_after(delay, signal.SIGALRM)
        elif fault.kind != "cut":  # The round makes that.
            signal_after(delay, signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)

    def note(self, what, **fields):
        self.log.write(self.rank, what, lineage=self.lineage, since=self.since, **fields)

    def complain(self, role, text):
        self.note("wrong", kind=role, text=text)

    def report(self, what, error):
        named = [self.lineage[-1][rank] for rank in getattr(error, "ranks", ())]
        self.note(what, kind=type(error).__name__, ranks=named, text=str(error))
