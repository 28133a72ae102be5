"""`plait run`: what ranks are given, and wrong calls."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.shell import PLAIT


def report(shell, expression, *options, args=(), env=None):
    """What `expression` is on each rank, in rank order."""
    script = shell.script(f"import json; print(json.dumps({expression}))")
    result = shell.run("run", *options, script, *args, env=env)
    assert (result.returncode, result.stderr) == (0, b"")
    return [json.loads(line.partition(b"] ")[2]) for line in sorted(result.stdout.splitlines())]


def test_environment_is_torchruns(shell):
    stale = {"RANK": "7", "MASTER_ADDR": "elsewhere", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    ranks = report(shell, "dict(os.environ)", "-n", 3, env=stale)
    assert len(ranks) == 3
    for rank, env in enumerate(ranks):
        assert env["RANK"] == env["LOCAL_RANK"] == str(rank)
        assert env["WORLD_SIZE"] == env["LOCAL_WORLD_SIZE"] == "3"
        assert (env["MASTER_ADDR"], env["MASTER_PORT"]) == ("127.0.0.1", ranks[0]["MASTER_PORT"])
        assert 1 <= int(env["OMP_NUM_THREADS"]) <= max(len(os.sched_getaffinity(0)) // 3, 1)
        assert "TORCHELASTIC_USE_AGENT_STORE" not in env


def test_the_port_is_free(shell):
    address = "(os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT']))"
    assert report(shell, f"__import__('socket').socket().bind({address})", "-n", 1) == [None]


def test_a_chosen_thread_count_is_kept(shell):
    chosen = {"OMP_NUM_THREADS": "5"}
    assert report(shell, "os.environ['OMP_NUM_THREADS']", "-n", 1, env=chosen) == ["5"]


@pytest.mark.parametrize(
    "args",
    [
        ["-n", "5", "--help", "-m", "--bind=x", "", "a b", "*", "$HOME", os.fsdecode(b"\xff")],
        ["--", "-x", "--"],
    ],
)
def test_arguments_reach_the_script_untouched(shell, args):
    assert report(shell, "sys.argv", "-n", 1, args=args) == [["job.py", *args]]


def test_a_module(shell):
    (shell.folder / "package").mkdir()
    shell.script("print(__name__, sys.argv[1:])", "package/inner.py")
    result = shell.run("run", "-n", 1, "-m", "package.inner", "-m")
    assert result.stdout == b"[0] __main__ ['-m']\n"


def test_only_rank_0_reads_standard_input(shell):
    script = shell.script("print(repr(sys.stdin.read()))")
    result = shell.finish(shell.start("run", "-n", 2, script, stdin=subprocess.PIPE), b"hello")
    assert sorted(result.stdout.splitlines()) == [b"[0] 'hello'", b"[1] ''"]


def test_ranks_inherit_no_descriptor_and_no_blocked_signal(shell):
    blocked = "list(signal.pthread_sigmask(signal.SIG_BLOCK, []))"
    ranks = report(shell, f"[sorted(os.listdir('/proc/self/fd')), {blocked}]", "-n", 2)
    assert ranks == [[["0", "1", "2", "3"], []]] * 2  # The fourth is the listing's own.


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-n", 2, "missing.py"], "no script missing.py"),
        (["-n", 2, "json"], "add -m"),
        (["-n", 2, "-m", "missing.inner"], "no module missing.inner"),
        (["-n", 2, "-m", "job.py"], "leave out -m"),
        (["-n", 0, "job.py"], "at least one rank"),
        (["-n", "two", "job.py"], "Invalid value"),
        (["-n", 2, "--bind", "socket", "job.py"], "numa"),
        (["-n", 2], "SCRIPT"),
        (["job.py"], "--ranks"),
        (["job.py", "-n", 2], "put -n before job.py"),
        (["-n", 2, sys.executable, "job.py"], f"leave out {sys.executable}"),
    ],
)
def test_a_wrong_call(shell, args, message):
    shell.script("print('started')")
    result = shell.run("run", *args)
    assert (result.returncode, result.stdout) == (2, b"")
    assert message in result.stderr.decode()
    assert b"Traceback" not in result.stderr


def test_more_ranks_than_descriptors(shell):
    limited = ["sh", "-c", 'ulimit -n 32; exec "$@"', "sh", *PLAIT]
    result = shell.run("run", "-n", 50, shell.script(""), program=limited)
    assert (result.returncode, result.stderr) == (2, b"plait: Too many open files\n")


def test_the_launcher_imports_nothing_slow(shell):
    timed = [sys.executable, "-X", "importtime", "-m", "plait"]
    result = shell.run("run", "-n", 1, shell.script(""), program=timed)
    imported = {line.rpartition(b"|")[2].strip() for line in result.stderr.splitlines()}
    assert b"plait.runtime.launcher" in imported
    assert not imported & {b"numpy", b"rich", b"plait.compiler"}


def test_ranks_share_out_the_usable_cores(shell):
    usable = sorted(os.sched_getaffinity(0))
    if len(usable) < 2:
        pytest.skip("needs two CPUs")
    affinity = "sorted(os.sched_getaffinity(0))"
    first, second = report(shell, affinity, "-n", 2)
    assert sorted(first + second) == usable
    assert report(shell, affinity, "-n", 2, "--bind", "none") == [usable] * 2
