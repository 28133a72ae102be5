"""The launcher, called from Python."""

import math
import os
import signal
import sys

import pytest

from plait.runtime.launcher import Failure, Outcome, launch
from tests.support.shell import read_until


def test_launch_from_python(shell):
    before = os.listdir("/proc/self/fd")
    pieces = []
    command = ["sh", "-c", "echo $RANK; exit $((RANK * 3))"]
    outcome = launch(command, 2, env=shell.env, stdout=pieces.append, grace=30)
    assert outcome == Outcome(3, (Failure(1, 3),))
    assert sorted(pieces) == [b"[0] 0\n", b"[1] 1\n"]
    assert set(os.listdir("/proc/self/fd")) <= set(before)  # The collector may close older ones.


def test_an_error_in_a_destination_ends_the_job_and_is_raised(shell):
    with pytest.raises(ValueError, match="invalid literal"):
        launch(["sh", "-c", "echo text; sleep 600"], 2, env=shell.env, stdout=int)
    assert not shell.running()


@pytest.mark.parametrize(
    ("command", "options", "error"),
    [
        ("true", {}, TypeError),
        (["no-such-program"], {}, FileNotFoundError),
        (["true"], {"bind": "socket"}, ValueError),
        (["true"], {"grace": math.nan}, ValueError),
        (["true", "a\0b"], {}, ValueError),
    ],
)
def test_launch_refuses(command, options, error):
    with pytest.raises(error):
        launch(command, 2, **options)


def test_a_python_caller_gets_its_keyboard_interrupt(shell):
    source = """if True:
        import signal
        from plait.runtime.launcher import launch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            launch(["sh", "-c", "echo ready; exec sleep 600"], 2)
        except KeyboardInterrupt:
            print("interrupted")
    """
    process = shell.start("-c", source, program=[sys.executable])
    read_until(process.stdout, b"ready\n", 2)
    process.send_signal(signal.SIGINT)
    assert shell.finish(process).stdout == b"interrupted\n"


@pytest.mark.slow
def test_sigterm_comes_before_sigkill_even_for_a_stopped_rank(shell):
    script = """
        if [ $RANK = 1 ]; then until [ -e "$0" ]; do sleep 0.01; done; exit 3; fi
        trap 'echo ignored' TERM; : > "$0"; kill -STOP $$; while :; do sleep 0.05; done
    """
    pieces = []
    command = ["sh", "-c", script, shell.folder / "ready"]
    outcome = launch(command, 2, env=shell.env, stdout=pieces.append, grace=0.2, kill_after=4)
    assert (outcome, pieces) == (Outcome(3, (Failure(1, 3),)), [b"[0] ignored\n"])
    assert not shell.running()
