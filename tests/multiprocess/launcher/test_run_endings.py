"""`plait run`: how a job ends. `Shell.finish` asserts that no process is left."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.support.shell import DEADLINE, PLAIT, plait_after, read_until, wait_until

FAMILY = """
    subprocess.Popen(["sleep", "600"])
    subprocess.run("sleep 600 &", shell=True, start_new_session=True)  # An orphaned daemon.
    print("ready")
"""
IDLE_FAMILY = FAMILY + "    time.sleep(600)\n"


def start(shell, source, *options, ranks=2, **keywords):
    process = shell.start("run", "-n", ranks, *options, shell.script(source), **keywords)
    read_until(process.stdout, b"ready\n", ranks)
    return process


def stat(pid):
    """A process's state and its parent."""
    state, parent, *_ = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return state, int(parent)


def children(shell, parent):
    return [pid for pid in shell.running() if stat(pid)[1] == parent]


@pytest.mark.parametrize(
    ("ending", "status", "how"),
    [
        ("sys.exit(7)", 7, b"exited with status 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, b"was killed by SIGKILL"),
        ("os.kill(os.getpid(), 40)", 168, b"was killed by signal 40"),
    ],
)
def test_a_failure_ends_the_job(shell, ending, status, how):
    script = shell.script(FAMILY + f"    {ending} if rank == 1 else time.sleep(600)")
    result = shell.run("run", "-n", 2, script)
    assert (result.returncode, result.stderr) == (status, b"plait: rank 1 " + how + b"\n")


def test_other_ranks_have_time_to_report_but_the_first_failure_counts(shell):
    script = shell.script("""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        link = open("link", "w" if rank == 1 else "r")
        if rank == 1:
            print(time.monotonic(), os.getpid(), file=link, flush=True)
            os._exit(3)
        died, peer = link.read().split()
        while os.path.exists(f"/proc/{peer}"):
            time.sleep(0.01)
        hurried = signal.sigtimedwait([signal.SIGTERM], 0.2) and time.monotonic() < float(died) + 1
        sys.exit("had no grace" if hurried else "lost my peer")
    """)
    os.mkfifo(shell.folder / "link")
    result = shell.run("run", "-n", 2, script)
    assert result.returncode == 3
    assert result.stderr == b"[0] lost my peer\nplait: rank 1 exited with status 3\n"


def test_the_first_of_two_unnoticed_deaths_counts(shell):
    process = start(shell, "print('ready'); time.sleep(600)")
    [supervisor] = children(shell, process.pid)
    ranks = children(shell, supervisor)
    ranks.sort(key=lambda pid: b"\0RANK=1\0" in Path(f"/proc/{pid}/environ").read_bytes())
    os.kill(supervisor, signal.SIGSTOP)  # As on a machine too busy to run it.
    wait_until(lambda: stat(supervisor)[0] == "T")
    for pid in reversed(ranks):
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda pid=pid: stat(pid)[0] == "Z")
    os.kill(supervisor, signal.SIGCONT)
    assert shell.finish(process).stderr == b"plait: rank 1 was killed by SIGKILL\n"


@pytest.mark.slow
def test_keep_going(shell):
    script = shell.script("""
        if rank == 0:
            sys.exit("broken")
        while not os.path.exists("go"):
            time.sleep(0.01)
        print("survived")
        sys.exit(4)
    """)
    process = shell.start("run", "-n", 2, "--keep-going", script)
    said = read_until(process.stderr, b"status 1\n")
    assert said == b"[0] broken\nplait: rank 0 exited with status 1\n"
    time.sleep(1.3)  # Beyond the grace.
    (shell.folder / "go").touch()
    result = shell.finish(process)
    assert (result.returncode, result.stdout) == (1, b"[1] survived\n")
    assert result.stderr == b"plait: rank 1 exited with status 4\n"


@pytest.mark.slow
def test_a_successful_job_leaves_no_daemon(shell):
    assert shell.run("run", "-n", 2, shell.script(FAMILY)).returncode == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=str)
def test_a_signal_ends_the_job(shell, number):
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("the tests were started with this signal ignored")
    process = start(shell, IDLE_FAMILY)
    process.send_signal(number)
    assert shell.finish(process).returncode == 128 + number


@pytest.mark.slow
def test_nohup_is_respected(shell):
    process = start(shell, "print('ready'); time.sleep(0.5)", program=["nohup", *PLAIT])
    process.send_signal(signal.SIGHUP)
    assert shell.finish(process).returncode == 0


@pytest.mark.slow
def test_ctrl_c_arrives_once_and_a_second_kills(shell):
    source = """
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: print(signal.Signals(number).name))
        print("ready")
        time.sleep(600)
    """
    patient = "from plait.runtime.launcher import launch; launch.__kwdefaults__['kill_after'] = 600"
    process = start(shell, source, ranks=1, process_group=0, program=plait_after(patient))
    os.killpg(process.pid, signal.SIGINT)
    assert read_until(process.stdout, b"SIGTERM\n") == b"[0] SIGINT\n[0] SIGTERM\n"
    os.killpg(process.pid, signal.SIGINT)
    assert shell.finish(process).returncode == 130


def test_ctrl_z_stops_the_ranks_too(shell):
    process = start(shell, "print('ready'); time.sleep(600)", process_group=0)
    [supervisor] = children(shell, process.pid)
    job = [process.pid, *children(shell, supervisor)]
    for number, state in [(signal.SIGTSTP, "T"), (signal.SIGCONT, "S")] * 2:
        os.killpg(process.pid, number)
        wait_until(lambda state=state: all(stat(pid)[0] == state for pid in job))


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_launcher_leaves_nothing(shell, kill):
    process = start(shell, IDLE_FAMILY, process_group=0)
    wait_until(lambda: len(shell.running()) == 8)
    kill(process.pid, signal.SIGKILL)
    wait_until(lambda: not shell.running())


def test_a_killed_supervisor_leaves_nothing(shell):
    process = start(shell, "subprocess.Popen(['sleep', '600']); print('ready'); time.sleep(600)")
    os.kill(*children(shell, process.pid), signal.SIGKILL)
    assert process.wait(DEADLINE) == 1
    wait_until(lambda: not shell.running())
    assert process.stderr.read().startswith(b"plait: ")


@pytest.mark.slow
def test_a_reader_that_never_reads_holds_up_no_ending(shell):
    script = shell.script("""
        if rank == 0:
            print("x" * 80_000)  # More than the reader's pipe holds.
            open("full", "w")
        while rank == 0:
            print("x" * 10000)
        while not os.path.exists("full"):
            time.sleep(0.01)
        print("failing", file=open("failing", "w"))
        sys.exit(3)
    """)
    process = shell.start("run", "-n", 2, script)
    wait_until((shell.folder / "failing").exists)
    wait_until(lambda: shell.running() == [process.pid])
    process.terminate()
    assert process.wait(DEADLINE) == 128 + signal.SIGTERM
