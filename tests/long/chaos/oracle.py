"""Judges a round by its log alone.

A busy machine is allowed for in three ways, none of which excuses a hang, a wrong element or a
second job. Whether a stop or a cut was harmless follows from how long it really lasted. A timeout
that the script had to make short may pass. And if the machine itself stood still for a good part
of the heartbeat timeout, any rank may have seemed silent.
"""

import math
import signal
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

from tests.long.chaos.rank import EXIT_STATUS
from tests.long.chaos.script import DEATHS, FOR_GOOD

_STATUS = {"kill": str(-signal.SIGKILL), "exit": str(EXIT_STATUS)}


class Finding(NamedTuple):
    rule: str
    text: str


class History:
    def __init__(self, script, pace, events):
        self.script, self.events = script, events
        self.heartbeat = script.heartbeat * pace
        self.faults = {fault.victim: fault for fault in script.faults}
        self.strikes = {event.rank: event for event in self.all("struck")}
        self.healings = {event.rank: event.time for event in self.all("healed")}
        self.errors = self.all("error", "gave up")

    def all(self, *whats):
        return [event for event in self.events if event.what in whats]

    @cached_property
    def stood_still(self):
        return any(event.time - event.since > self.heartbeat / 3 for event in self.all("late"))

    def harmful(self, *kinds, before=math.inf):
        """The strikes of these kinds, or of any, that may rightly cause an error."""
        return [
            strike
            for strike in self.strikes.values()
            if (not kinds or strike.kind in kinds) and strike.time <= before and self.harms(strike)
        ]

    def harms(self, strike):
        length = self.healings.get(strike.rank, math.inf) - strike.time
        if strike.kind == "cut":  # Retransmissions back off, and ARP and SYN wait a second each.
            return 2 * length + 3 > self.heartbeat
        if strike.kind == "stop":
            return 2 * length > self.heartbeat
        return strike.kind not in ("sleep", "gil")

    def gone(self, moment):
        """A rank closes its links before it can log that it has given up or left."""
        dead = {strike.rank for strike in self.harmful(*DEATHS, before=moment)}
        return dead | {left.rank for left in self.all("gave up", "closed") if left.since <= moment}

    def silent_to(self, rank, moment=math.inf):
        silent = {strike.rank for strike in self.harmful("stop", before=moment)}
        hosts = self.script.hosts
        for cut in self.harmful("cut", before=moment):
            side = {peer for peer, host in enumerate(hosts) if host == hosts[cut.rank]}
            others = set(range(len(hosts))) - side
            if cut.rank in self.healings:  # Each side then hears the other's verdict.
                return side | others
            silent |= others if rank in side else side
        return silent

    @cached_property
    def survivors(self):
        """The last roll call of each rank that was at work when the round ended."""
        last = {event.rank: event for event in self.all("worked")}
        return {event.rank: last.get(event.rank) for event in self.all("closed")}

    def may_time_out(self, error):
        return error.kind == "StallError" and self.script.needs_timeout

    def is_from_load(self, error):
        """Whether it is excused, although no fault had done harm yet."""
        excused = self.stood_still or any(map(self.may_time_out, self.errors[:1]))
        return excused and not self.harmful(before=error.time)


def judge(script, pace, events):
    history = History(script, pace, events)
    return [Finding(rule, text) for rule, check in RULES.items() for text in check(history)]


def hangs(history):
    for event in history.all("hung"):
        yield f"rank {event.rank} passed the deadline"


def wrong_arrays(role):
    def check(history):
        for event in history.all("wrong"):
            if event.kind == role:
                yield f"rank {event.rank}: {event.text}"

    return check


def crashes(history):
    """Any exception but a PlaitError ends its rank with the status 1."""
    for event in history.all("ended"):
        strike = history.strikes.get(event.rank)
        if event.kind not in ("0", strike and _STATUS.get(strike.kind)):
            yield f"rank {event.rank} ended with the status {event.kind}"


def wrong_names(history):
    for error in history.errors:
        if error.kind != "PeerLostError" or history.stood_still:
            continue
        guilty = history.gone(error.time) | history.silent_to(error.rank, error.time)
        if not error.ranks or set(error.ranks) - guilty:
            yield f"rank {error.rank} named {list(error.ranks)}, of {sorted(guilty)}: {error.text}"


def needless_errors(history):
    for error in history.errors:
        harmful = history.harmful(before=error.time)
        if error.kind == "MismatchError":
            needed = any(s.kind == "mismatch" and s.lineage == error.lineage for s in harmful)
        elif error.kind == "StallError":
            needed = history.may_time_out(error)
        else:
            needed = harmful or history.is_from_load(error)
        if not needed:
            yield f"rank {error.rank} had a {error.kind}: {error.text}"


def missed_mismatches(history):
    for strike in history.harmful("mismatch"):
        for event in history.all("worked"):
            if event[1:4] == (strike.rank, "worked", strike.lineage) and event.time > strike.time:
                yield f"rank {strike.rank} worked on after {strike.text}"
                break


def disagreements(history):
    if history.all("hung") or history.stood_still:
        return
    for rank, roll in history.survivors.items():
        if not roll or set(roll.members) != history.survivors.keys():
            yield f"rank {rank} ended in {roll and roll.members}, of {sorted(history.survivors)}"


def second_jobs(history):
    """Of two communicators that work, one descends from the other, or has outlived its ranks."""
    firsts = {}
    for event in sorted(history.all("worked")):
        firsts.setdefault(event.lineage, event)
    for one, later in combinations(firsts.values(), 2):
        related = all(a == b for a, b in zip(one.lineage, later.lineage, strict=False))
        if not related and set(one.members) - history.gone(later.time):
            yield f"both {one.lineage} and {later.lineage} worked"


def needless_surrenders(history):
    """Deaths alone stop no rank that has started. Nor does lasting silence stop a majority."""
    if history.stood_still:
        return
    started = {event.rank for event in history.all("joined")}
    dead = {strike.rank for strike in history.harmful(*DEATHS)}
    silences = [history.faults[strike.rank] for strike in history.harmful("stop", "cut")]
    for event in history.all("gave up"):
        if event.rank not in started:
            continue
        sound = started - dead - history.silent_to(event.rank)
        is_clear = all(fault.length == FOR_GOOD for fault in silences) and event.rank in sound
        if not silences or (is_clear and 2 * len(sound) > history.script.size):
            yield f"rank {event.rank} gave up: {event.text}"


RULES = {
    "hang": hangs,
    "wrong result": wrong_arrays("result"),
    "input changed": wrong_arrays("input"),
    "crash": crashes,
    "wrong name": wrong_names,
    "needless error": needless_errors,
    "missed mismatch": missed_mismatches,
    "disagreement": disagreements,
    "two jobs": second_jobs,
    "needless surrender": needless_surrenders,
}
