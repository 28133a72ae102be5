"""The oracle can fail: each test plants a bug in the ranks of a real round."""

import time
from dataclasses import replace

import pytest

import plait
from plait._native import ControlPlane
from plait.runtime.callbacks import Callbacks
from plait.runtime.communicator import Communicator
from plait.runtime.faults.membership import MembershipAgreement
from tests.long.chaos import rounds
from tests.long.chaos.oracle import History
from tests.long.chaos.script import CALLS_IN_A_PASS, DEADLINE, Fault, Script
from tests.support.patching import patch

LATE = CALLS_IN_A_PASS + 1  # After a roll call, and so after every rank's start-up.
# Only FREEZE needs a heartbeat timeout. In the others, a starved rank must not seem silent.
KILL = Script(1, "shm", (0, 0, 0), (Fault("kill", 2, number=LATE),), min_heartbeat=DEADLINE)
PAUSE = replace(KILL, faults=(Fault("sleep", 2, length=0.02),))
MISMATCH = replace(KILL, faults=(Fault("mismatch", 2),))
FREEZE = Script(1, "tcp", (0, 0, 0), (Fault("stop", 2, number=LATE, wakes=True),))


def after_all_reduce(spoil):
    real = Communicator.all_reduce

    def all_reduce(comm, x, out=None, **options):
        result = real(comm, x, out=out, **options)
        if options["async_op"]:
            result.wait()
        if x.size and out is not None:
            spoil(x, out)
        return result

    patch(Communicator, "all_reduce", all_reduce)


def wrong_sum(rank):
    after_all_reduce(lambda x, out: out.put(-1, out[-1] + 1))


def scribble(rank):
    after_all_reduce(lambda x, out: x.put(0, -5))


def hang(rank):
    """In both survivors, since a real `shrink` would time out in a race with the deadline."""
    patch(Communicator, "shrink", lambda comm, timeout: time.sleep(3600))


def wrong_name(rank):
    patch(Callbacks, "error", lambda *_: plait.PeerLostError("planted", [1]))


def foreign_error(rank):
    patch(Callbacks, "error", lambda *_: OSError("planted"))


def no_need_of_a_majority(rank):
    """And on waking, rank 2 takes the others for silent rather than listen to them."""
    patch(MembershipAgreement, "unproved", set())
    if rank == 2:
        patch(ControlPlane, "listen", lambda _: ([], {}, [0, 1]))


def false_alarm(rank):
    real = Communicator.all_gather

    def all_gather(comm, x, **options):
        if comm.parent_ranks is None:
            raise plait.PlaitError("planted")
        return real(comm, x, **options)

    patch(Communicator, "all_gather", all_gather)


def surrender(rank):
    def shrink(comm, timeout):
        raise plait.PeerLostError("planted", [2])

    if rank == 1:
        patch(Communicator, "shrink", shrink)


def deaf_to_mismatches(rank):
    def do_nothing(comm, *arrays, async_op, **options):
        return comm.all_gather(0, async_op=async_op)

    for name in ("all_reduce", "reduce", "broadcast", "gather", "reduce_scatter", "scatter"):
        patch(Communicator, name, do_nothing)
    patch(Communicator, "all_to_all", do_nothing)
    patch(Communicator, "barrier", do_nothing)


CASES = {
    # A heartbeat timeout no longer than the deadline, so `stood_still` covers a stall that long.
    hang: (replace(KILL, deadline=3, min_heartbeat=3), {"hang"}),
    no_need_of_a_majority: (FREEZE, {"two jobs", "disagreement"}),
    wrong_sum: (PAUSE, {"wrong result"}),
    scribble: (PAUSE, {"input changed"}),
    wrong_name: (KILL, {"wrong name"}),
    foreign_error: (KILL, {"crash"}),
    false_alarm: (PAUSE, {"needless error"}),
    surrender: (KILL, {"needless surrender"}),
    deaf_to_mismatches: (MISMATCH, {"missed mismatch", "wrong result"}),
}


@pytest.fixture(scope="module")
def worker():
    with rounds.workers(1) as pool:
        yield pool


@pytest.mark.parametrize("bug", CASES, ids=lambda bug: bug.__name__)
def test_it_catches_a_planted_bug(bug, worker):
    script, rules = CASES[bug]
    outcome = worker.apply_async(rounds.play, [script, None, bug]).get(timeout=280)
    if History(script, outcome.pace, outcome.events).stood_still:
        pytest.skip("the machine stood still, and the oracle allows for that")
    assert {finding.rule for finding in outcome.findings} == rules, str(outcome)
    if bug is hang:  # And it was this hang, not a slow start.
        assert outcome.output.count("in <lambda>") == 2, str(outcome)


def test_a_rank_is_not_gone_during_its_last_roll_call(worker):
    """Otherwise a second job that began in that pass would seem to have outlived the first."""
    outcome = worker.apply_async(rounds.play, [PAUSE]).get(timeout=280)
    history = History(PAUSE, outcome.pace, outcome.events)
    assert not outcome.findings, str(outcome)
    assert len(history.survivors) == PAUSE.size, str(outcome)
    for rank, roll in history.survivors.items():
        assert rank not in history.gone(roll.time), str(outcome)
