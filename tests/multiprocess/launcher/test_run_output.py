"""`plait run`: how the ranks' output is merged."""

import os
import signal
import subprocess

import pytest

from plait.runtime.launcher import launch
from tests.support.shell import PLAIT, plait_after, read_until

# A rank that is held up for a second in the middle of a line would rightly have it cut.
HOLDING = plait_after("from plait.runtime.launcher import output; output._HOLD_OTHERWISE = 600")


def test_each_stream_is_labelled_and_kept_apart(shell):
    result = shell.run("run", "-n", 2, shell.script("print('out'); print('err', file=sys.stderr)"))
    assert result.returncode == 0
    assert sorted(result.stdout.splitlines()) == [b"[0] out", b"[1] out"]
    assert sorted(result.stderr.splitlines()) == [b"[0] err", b"[1] err"]


@pytest.mark.slow
def test_lines_stay_whole_and_in_order(shell):
    script = shell.script("""
        for i in range(2000):
            print(rank, i, "x" * (i % 200), file=sys.stderr if rank == 2 else sys.stdout)
    """)
    result = shell.run("run", "-n", 3, script, stderr=subprocess.STDOUT, program=HOLDING)
    lines = result.stdout.decode().splitlines()
    assert len(lines) == 6000
    for rank in range(3):
        own = [line for line in lines if line.startswith(f"[{rank}]")]
        assert own == [f"[{rank}] {rank} {i} {'x' * (i % 200)}" for i in range(2000)]


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (b"", b""),
        (b"no end", b"[0] no end\n"),
        (b"a\n\nb\n", b"[0] a\n[0] \n[0] b\n"),
        (b"\xff\xfe\x00\xe2\x82\n", b"[0] \xff\xfe\x00\xe2\x82\n"),
        (b"a\r\nb\r\n", b"[0] a\r\n[0] b\r\n"),
        (b"\r10%\r20%\n", b"\r[0] 10%\r[0] 20%\n"),
        (b"10%\r20%\r", b"[0] 10%\r[0] 20%\r\n"),
    ],
)
def test_odd_output(shell, written, shown):
    (shell.folder / "text").write_bytes(written)
    for label, expected in [(True, shown), (False, written)]:
        pieces = []
        launch(["cat", shell.folder / "text"], 1, label=label, env=shell.env, stdout=pieces.append)
        assert b"".join(pieces) == expected


def test_labels_can_be_left_out(shell):
    assert shell.run("run", "-n", 2, "--no-label", shell.script("print(1)")).stdout == b"1\n1\n"


@pytest.mark.slow
def test_huge_lines_are_not_mixed(shell):
    result = shell.run(
        "run", "-n", 2, shell.script("print(str(rank) * 3_000_000)"), program=HOLDING
    )
    expected = [b"[%d] " % rank + b"%d" % rank * 3_000_000 for rank in range(2)]
    assert sorted(result.stdout.splitlines()) == expected


@pytest.mark.slow
def test_an_endless_line_is_not_held_in_memory(shell):
    script = shell.script("""
        for _ in range(200):
            sys.stdout.buffer.write(bytes(1 << 20))
        print("done", file=sys.stderr)
        time.sleep(600)
    """)
    process = shell.start("run", "-n", 1, script, stdout=subprocess.DEVNULL)
    read_until(process.stderr, b"done")
    with open(f"/proc/{process.pid}/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    assert peak < 150 << 10


@pytest.mark.slow
def test_output_arrives_while_the_rank_runs(shell):
    script = shell.script("print('line'); print('\\r50%', end=''); time.sleep(600)")
    process = shell.start("run", "-n", 1, script)
    assert read_until(process.stdout, b"50%") == b"[0] line\n\r[0] 50%"


@pytest.mark.slow
def test_an_interrupted_line_is_ended_and_labelled_again(shell):
    script = shell.script("""
        def wait_for(name):
            while not os.path.exists(name):
                time.sleep(0.01)
        if rank == 0:
            print("loading", end="")
            wait_for("second")
            print("done")
        else:
            wait_for("first")
            print("hello", file=sys.stderr)
    """)
    process = shell.start("run", "-n", 2, script, stderr=subprocess.STDOUT)
    seen = read_until(process.stdout, b"loading")
    (shell.folder / "first").touch()
    seen += read_until(process.stdout, b"hello\n")
    (shell.folder / "second").touch()
    assert seen + shell.finish(process).stdout == b"[0] loading\n[1] hello\n[0] done\n"


def test_a_closed_pipe_ends_the_job_quietly(shell):
    process = shell.start("run", "-n", 2, shell.script("while True: print('y')"))
    read_until(process.stdout, b"y\n")
    process.stdout.close()
    result = shell.finish(process)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")


def test_a_full_disk_is_reported(shell):
    with open("/dev/full", "wb") as full:
        result = shell.run("run", "-n", 2, shell.script("print(1); time.sleep(600)"), stdout=full)
    assert (result.returncode, result.stderr) == (2, b"plait: No space left on device\n")


def test_closed_standard_streams(shell):
    closed = ["sh", "-c", 'exec "$@" <&- >&-', "sh", *PLAIT]
    script = shell.script("print('out'); print(repr(sys.stdin.read()), file=sys.stderr)")
    result = shell.run("run", "-n", 1, script, program=closed)
    assert (result.returncode, result.stderr) == (0, b"[0] ''\n")


def test_a_non_blocking_destination_loses_nothing(shell):
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    with open(read_end, "rb") as reader:
        process = shell.start("run", "-n", 1, shell.script("print('x' * 10**6)"), stdout=write_end)
        os.close(write_end)
        assert len(read_until(reader, b"\n")) == 10**6 + 5
    assert shell.finish(process).returncode == 0
