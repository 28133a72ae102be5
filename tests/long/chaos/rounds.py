"""Plays a script: forks the ranks, cuts and heals, and sees when all have settled."""

import ctypes
import faulthandler
import mmap
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import NamedTuple

from plait import _native
from plait.bootstrap import root_address
from plait.runtime import startup  # noqa: F401  Each rank would otherwise load them anew.
from plait.runtime.faults import shrinking  # noqa: F401  Each rank would otherwise load them anew.
from testbed import hosts
from tests.long.chaos import log, oracle, rank
from tests.long.chaos.script import DEADLINE, DEATHS, FOR_GOOD, Script
from tests.support import job
from tests.support.shell import LAUNCHERS

_TICK = 0.01
_NOTABLY_LATE = 0.1
_STACK_SECONDS = 10.0  # For a hung rank to print its stack.
_PR_SET_PDEATHSIG = 1


class Outcome(NamedTuple):
    script: Script
    pace: float
    events: list[log.Event]
    output: str
    findings: list[oracle.Finding]

    def __str__(self):
        seed = self.script.seed
        replay = f"python -m tests.long.chaos --rounds 1 --seed {seed} --pace {self.pace:g}"
        findings = [f"  {rule}: {text}" for rule, text in self.findings]
        story = [str(self.script), log.tell(self.events), self.output]
        return "\n".join([f"Round {seed}. To replay it: {replay}", *findings, *story])


def workers(count):
    """Processes to `play` in. It forks, which is safe only where nothing else has been going on."""
    # Ctrl-C is for the caller: a pool would replace the workers that it ended.
    deaf = (signal.SIGINT, signal.SIG_IGN)
    return multiprocessing.get_context("forkserver").Pool(count, signal.signal, deaf)


def current_pace():
    """Timeouts that suit an idle machine would take a rank that waits for a core for lost."""
    crowding = os.getloadavg()[0] / len(os.sched_getaffinity(0))
    return round(min(max(crowding / 4, 1), 4), 1)


def play(script, pace=None, sabotage=None):
    """Each rank first calls `sabotage` with its number. Raises `hosts.Unavailable`."""
    pace = pace or current_pace()
    with ExitStack() as stack:
        game = _Round(script, pace, stack)
        game.start(sabotage)
        game.conduct()
        game.output.seek(0)
        events, output = game.log.events, game.output.read().decode(errors="replace")
    return Outcome(script, pace, events, output, oracle.judge(script, pace, events))


def play_if_possible(script, pace=None):
    """An outcome, or why this machine cannot play the script."""
    try:
        if script.layout == "fabric" and not _has_fabric():
            return "libfabric or its tcp provider is missing"
        return play(script, pace)
    except hosts.Unavailable as reason:
        return str(reason)


@cache
def _has_fabric():
    """A child finds out, since the library does not survive a fork."""
    if not (child := os.fork()):
        try:
            os.environ.update(job.FABRIC)
            os._exit(not _native.fabric_offers(1 << 18))
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


class _Round:
    def __init__(self, script, pace, stack):
        self.script, self.pace = script, pace
        self.log = stack.enter_context(closing(log.Log()))
        self.output = stack.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        self.orders = stack.enter_context(mmap.mmap(-1, 1))
        self.port = stack.enter_context(root_address.reserve()).getsockname()[1]
        self.places = None
        if script.layout == "hosts":
            self.cluster = stack.enter_context(hosts.Cluster())
            made = {host: self.cluster.host() for host in sorted(set(script.hosts))}
            self.places = [made[host] for host in script.hosts]
        self.pids = {}  # Of ranks not yet reaped, so no other process can have one of these.
        stack.callback(self.kill_all)
        self.unstruck = {fault.victim: fault for fault in script.faults}
        self.frozen = {}
        self.agenda = []  # Times, each with a method and the fault to call it with.
        self.worked = {}  # When each rank began its last roll call, if nothing has happened since.
        self.calm = time.monotonic()  # Since the last strike or healing.

    def start(self, sabotage):
        # Rounds that run side by side may come upon each other's ports.
        common = {"MASTER_PORT": str(self.port), "PLAIT_TOKEN": os.urandom(8).hex()}
        common["MASTER_ADDR"] = hosts.meeting_point(self.places) if self.places else "127.0.0.1"
        for number in range(self.script.size):
            if pid := os.fork():
                self.pids[number] = pid
                continue
            try:
                self.become(number, common, sabotage)
                os._exit(0)
            except BaseException:
                os.write(2, f"rank {number}: {traceback.format_exc()}".encode())
            finally:
                os._exit(1)

    def become(self, number, common, sabotage):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for stream in (1, 2):
            os.dup2(self.output.fileno(), stream)
        faulthandler.enable(2)
        faulthandler.register(signal.SIGUSR1, 2)
        for name in [name for name in os.environ if name.startswith(LAUNCHERS)]:
            del os.environ[name]
        os.environ.update(common | self.script.environment(number, self.pace))
        if self.places:
            self.places[number].enter()
        if self.script.seed % 2:
            job.pull_regardless()
        if sabotage:
            sabotage(number)
        rank.Rank(self.script, number, self.pace, self.log, self.orders).run()

    def conduct(self):
        self.orders[0] = rank.WORK
        if self.wait_until(self.has_settled):
            for fault in [fault for fault in self.frozen.values() if fault.wakes]:
                self.heal(fault)
            if self.wait_until(self.has_settled):
                self.orders[0] = rank.LEAVE
                self.wait_until(lambda: not self.running())
        self.log.news()

    def wait_until(self, condition):
        while True:
            self.keep_up()
            if condition():
                return True
            has_struck = len(self.unstruck) < len(self.script.faults)
            deadline = self.script.deadline if has_struck else DEADLINE
            if time.monotonic() > self.calm + deadline * self.pace:
                break
            due = time.monotonic() + _TICK
            time.sleep(_TICK)
            if time.monotonic() - due > _NOTABLY_LATE:
                self.log.write(-1, "late", since=due)
        for number in self.unsettled() or self.running():
            self.log.write(number, "hung")
            self.dump_stack(number)
        return False

    def dump_stack(self, number):
        """Returns once the rank has printed its main thread's stack, which comes last."""
        output = self.output.fileno()
        os.write(output, f"rank {number} is at:\n".encode())
        start, end = os.fstat(output).st_size, time.monotonic() + _STACK_SECONDS * self.pace
        last_frame = f" in {self.become.__name__}\n".encode()
        os.kill(self.pids[number], signal.SIGUSR1)
        while last_frame not in os.pread(output, 1 << 20, start) and time.monotonic() < end:
            time.sleep(0.2)

    def keep_up(self):
        for number, pid in list(self.pids.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del self.pids[number]
                self.log.write(number, "ended", kind=str(os.waitstatus_to_exitcode(status)))
        for event in self.log.news():
            self.worked[event.rank] = event.since if event.what == "worked" else 0
            if event.what in ("struck", "spared"):
                self.follow(self.unstruck.pop(event.rank), event.time)
        for entry in [entry for entry in self.agenda if entry[0] <= time.monotonic()]:
            self.agenda.remove(entry)
            entry[1](entry[2])
        if self.orders[0] != rank.LEAVE:
            cutting = any(action == self.cut for _, action, _ in self.agenda)
            self.orders[0] = rank.WORK if cutting or self.is_more_to_come() else rank.REST

    def follow(self, fault, when):
        self.calm = max(self.calm, when)
        if fault.kind == "cut":
            self.agenda.append((when, self.cut, fault))
        elif fault.kind == "stop":
            self.agenda.append((when, self.see_stopped, fault))
        elif fault.kind in DEATHS:
            self.agenda.append((when, self.see_dead, fault))

    def see_dead(self, fault):
        """On a busy machine, the round could otherwise settle before the victim's timer fires."""
        if fault.victim in self.pids:
            self.agenda.append((0, self.see_dead, fault))
        else:
            self.calm = max(self.calm, time.monotonic())

    def see_stopped(self, fault):
        """On a busy machine, SIGCONT could otherwise come before the victim has set its timer."""
        if pid := self.pids.get(fault.victim):
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T":
                self.frozen[fault.victim] = fault
                self.plan_healing(fault)
            else:
                self.agenda.append((0, self.see_stopped, fault))

    def cut(self, fault):
        self.cluster.unplugging(self.places[fault.victim])()
        self.plan_healing(fault)

    def plan_healing(self, fault):
        self.calm = max(self.calm, time.monotonic())
        if fault.length != FOR_GOOD:
            self.agenda.append((time.monotonic() + fault.length * self.pace, self.heal, fault))

    def heal(self, fault):
        if fault.kind == "cut":
            self.cluster.unplugging(self.places[fault.victim], "up")()
        else:
            os.kill(self.pids[fault.victim], signal.SIGCONT)
            del self.frozen[fault.victim]
        self.log.write(fault.victim, "healed")
        self.calm = max(self.calm, time.monotonic())

    def running(self):
        return sorted(self.pids.keys() - self.frozen.keys())

    def unsettled(self):
        return [number for number in self.running() if self.worked.get(number, 0) <= self.calm]

    def is_more_to_come(self):
        waiting = [self.unstruck.get(number) for number in self.running()]
        return any(fault and fault.moment == "call" for fault in waiting)

    def has_settled(self):
        return not (self.agenda or self.is_more_to_come() or self.unsettled())

    def kill_all(self):
        for pid in self.pids.values():
            os.kill(pid, signal.SIGKILL)
        for pid in self.pids.values():
            os.waitpid(pid, 0)
