"""Programs that end with calls pending. Each needs an interpreter of its own."""

from contextlib import closing

import pytest

from tests.cli.shell import Shell

PRELUDE = """
import code, sys, threading, time
import numpy as np, plait
comm = plait.init(timeout=600)
x = np.ones(1 << 20)
if comm.rank == 0:
"""
RECEIVE = "time.sleep(0.5); comm.recv(x, 0); print('received')"
SEND = "comm.send(x, 1 - comm.rank, async_op=True)"
GIVE_UP = """
    try: comm.barrier(async_op=True).wait(0.1)
    except plait.StallError: sys.exit(3)
"""
POLL_FOR_EVER = """
    def poll(work):
        while True:
            try: work.wait(0)
            except plait.PlaitError: pass
    for _ in range(4):
        threading.Thread(target=poll, args=[comm.recv(x, 0, async_op=True)], daemon=True).start()
    time.sleep(0.1)
"""
CALL_FOR_EVER = """
    def call(step):
        while True:
            try: step()
            except plait.PlaitError: pass
    for step in (
        lambda: comm.recv(bytearray(8), 1),
        lambda: comm.sendrecv(x, 0, x.copy(), 0),
        lambda: plait.init(rank=0, size=1).all_gather_object(x),
        comm.barrier,
    ):
        threading.Thread(target=call, args=[step], daemon=True).start()
    time.sleep(0.3)
"""

# What rank 0 does, what rank 1 does, the job's status, and a part of its output.
PROGRAMS = {
    "exit within with": (f"    with comm: {SEND}; sys.exit(0)", RECEIVE, 0, "received"),
    "an error that was only shown": (
        f"    code.InteractiveInterpreter().runsource('1/0'); {SEND}",
        RECEIVE,
        0,
        "received",
    ),
    "a crash": ("    comm.barrier(async_op=True); 1/0", "time.sleep(600)", 1, "ZeroDivisionError"),
    "a wait given up": (GIVE_UP, "time.sleep(600)", 3, ""),
    "two sends that nobody receives": (f"    {SEND}", SEND, 0, "found a failure at exit"),
    "a peer that wants a message": ("    comm.barrier(async_op=True)", RECEIVE, 1, "rank 0 left"),
    "a peer that wants a collective": (f"    {SEND}", "comm.barrier()", 1, "rank 0 left"),
    "daemon threads": (POLL_FOR_EVER, "time.sleep(1)", 0, ""),
    "daemon threads in calls": (CALL_FOR_EVER, "time.sleep(1)", 0, ""),
}


@pytest.mark.parametrize("case", PROGRAMS)
def test_the_job_ends_at_once_and_loses_nothing(case, tmp_path):
    first, second, status, text = PROGRAMS[case]
    (tmp_path / "script.py").write_text(f"{PRELUDE}{first}\nelse:\n    {second}\n")
    with closing(Shell(tmp_path)) as shell:
        done = shell.run("run", "-n", 2, "script.py")
    output = (done.stdout + done.stderr).decode()
    assert done.returncode == status and text in output, output
