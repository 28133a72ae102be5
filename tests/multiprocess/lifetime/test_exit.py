"""The end of a program: pending calls, late calls and the exit status."""

import sys

import pytest

from tests.multiprocess.lifetime.scripts import run

PRELUDE = """
import atexit, code, ctypes, sys, threading, time, weakref
import numpy as np, plait
comm = plait.init(timeout=600)
x = np.ones(1 << 20)
if comm.rank == 0:
"""
RECEIVE = "time.sleep(0.5); comm.recv(x, 0); print('received')"
SEND = "comm.send(x, 1 - comm.rank, async_op=True)"
BROADCAST = "comm.broadcast(x[:4], root=comm.rank)"
CROSSED = (
    "    a, b = comm.split(0), comm.split(0); "
    "{0[0]}.send(x, 1 - comm.rank, async_op=True); {0[1]}.recv(x.copy(), async_op=True, tag=1)"
)
MISROUTE = (
    "comm.all_to_all_dynamic(x[:2], np.array([-1, 9]), out=np.ones((2, 2)), "
    "recv_counts=np.zeros(2, int), async_op=True)"
)
POLL = """
    work = comm.recv(x, 1, async_op=True)
    while not work.done(): time.sleep(0.01)
"""
CATCH_AT_EXIT = """
    @atexit.register
    def last():
        try: comm.barrier()
        except plait.PeerLostError: print("caught")
"""
POLL_ONCE = """
    (work := comm.recv(x, 1, tag=1, async_op=True)).done()
    comm.barrier()
    time.sleep(1)
"""
ABORT = f"{SEND}; comm.send(x[:1], 1 - comm.rank); comm.barrier(); comm.abort()"
GIVE_UP = """
    try: comm.barrier(async_op=True).wait(0.1)
    except plait.StallError: sys.exit(3)
"""
GIVE_UP_ANY = """
    try: plait.wait_any([comm.barrier(async_op=True)], timeout=0.1)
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
    "a wait for any that timed out": (GIVE_UP_ANY, "time.sleep(600)", 3, ""),
    "two sends that nobody receives": (f"    {SEND}", SEND, 1, "never received rank"),
    "two roots": (f"    {BROADCAST}", BROADCAST, 1, "disagree on call 1 "),
    "a status of its own": (f"    {SEND}; sys.exit(5)", "pass", 5, "found a failure at exit"),
    "a dropped communicator": (
        "    comm.split(0).send(x[:1], 1)",
        "group = comm.split(0); time.sleep(0.3); del group",
        1,
        "never received a message that rank 0 sent",
    ),
    "a failure that was only polled": (POLL, "pass", 1, "rank 1 left"),
    "a poll, and nothing amiss": (POLL_ONCE, "comm.barrier()", 0, ""),
    "a poll, and a wrong tag": (POLL_ONCE, "comm.send(x[:1], 0); comm.barrier()", 1, "never rec"),
    "a poll, and a lone call": (POLL_ONCE, f"comm.barrier(); {BROADCAST}", 1, "without making it"),
    "both abort": (f"    {ABORT}", ABORT, 0, ""),
    "C's exit": (
        "    comm.barrier(async_op=True); ctypes.CDLL(None).exit(7)",
        "time.sleep(600)",
        7,
        "",
    ),
    "a timeout that a handler lets out": (
        "    atexit.register(lambda: comm.barrier(async_op=True).wait(0.1))",
        "time.sleep(600)",
        1,
        "StallError",
    ),
    "counts that nobody saw refused": (f"    {MISROUTE}", MISROUTE, 1, "all_to_all_dynamic: "),
    "an error that a handler lets out": (
        "    atexit.register(comm.barrier)",
        "pass",
        1,
        "PeerLostError",
    ),
    "an error that a finaliser lets out": (
        "    weakref.finalize(comm, comm.barrier)",
        "pass",
        1,
        "PeerLostError",
    ),
    "an error that a handler catches": (CATCH_AT_EXIT, "pass", 0, "caught"),
    "sends in two groups": (
        CROSSED.format("ab"),
        CROSSED.format("ba").strip(),
        1,
        "never received",
    ),
    "a peer that wants a message": ("    comm.barrier(async_op=True)", RECEIVE, 1, "rank 0 left"),
    "a peer that wants a collective": (f"    {SEND}", "comm.barrier()", 1, "rank 0 left"),
    "daemon threads": (POLL_FOR_EVER, "time.sleep(1)", 0, ""),
    "daemon threads in calls": (CALL_FOR_EVER, "time.sleep(1)", 0, ""),
}


@pytest.mark.parametrize("case", PROGRAMS)
def test_the_job_ends_at_once_and_loses_nothing(case, tmp_path):
    first, second, expected, text = PROGRAMS[case]
    status, output = run(tmp_path, f"{PRELUDE}{first}\nelse:\n    {second}\n")
    assert status == expected and text in output, output


def test_a_failure_at_exit_leaves_handlers_and_files_their_turn(tmp_path):
    source = """
        import atexit, ctypes
        atexit.register(print, "handler")
        import numpy as np, plait

        comm = plait.init(rank=0, size=1)
        log = open("python", "w")
        log.write("kept")
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(b"c", b"w")))
        comm.send(np.ones(3), 0, tag=7)
        comm.recv(np.ones(3), 0, async_op=True)
    """
    status, output = run(tmp_path, source, "-B", program=[sys.executable])
    assert status == 1 and "handler" in output, output
    assert "never received a message that rank 0 sent (float64[3] with tag 7)" in output
    assert (tmp_path / "python").read_text() == (tmp_path / "c").read_text() == "kept"


def test_a_finaliser_makes_a_call_beside_a_pending_receive(tmp_path):
    source = """
        import numpy as np, plait

        class Array(np.ndarray):
            def method(self): pass

        class Last:
            def __del__(self):
                print("sum", comm.all_reduce(x)[0])

        comm, x, last = plait.init(), np.ones(2), Last()
        comm.recv(Array(3), 1 - comm.rank, async_op=True)
    """
    status, output = run(tmp_path, source)
    assert status == 0 and output.count("sum 2.0") == 2, output


def test_finalisers_receive_what_arrays_with_attributes_send(tmp_path):
    source = """
        import numpy as np, plait

        class Array(np.ndarray): pass

        class Last:
            def __del__(self):
                comm.recv(y, 1 - comm.rank)
                print("got", y[-1])

        comm, x, y, last = plait.init(timeout=20), Array(1 << 20), np.zeros(1 << 20), Last()
        x[:], x.name = 7, "weights"
        comm.send(x, 1 - comm.rank, async_op=True)
    """
    status, output = run(tmp_path, source)
    assert status == 0 and output.count("got 7.0") == 2, output


@pytest.mark.slow
def test_a_daemon_thread_in_calls_on_tensors_lets_the_program_end(tmp_path):
    pytest.importorskip("torch")
    source = """
        import threading, torch, plait

        comm, x, has_begun = plait.init(rank=0, size=1), torch.ones(4), threading.Event()

        def loop():
            while True:
                comm.all_reduce(x, "max")
                has_begun.set()

        threading.Thread(target=loop, daemon=True).start()
        has_begun.wait()
    """
    assert run(tmp_path, source, "-B", program=[sys.executable]) == (0, "")


def test_a_call_that_comes_too_late_to_be_planned_fails_the_process(tmp_path):
    source = """
        import logging, numpy as np, plait

        class Handler(logging.Handler):
            def emit(self, record): pass

        class Global:
            def __del__(self, comm=plait.init(), x=np.ones(2)):
                comm.all_reduce(x)

        logging.getLogger().addHandler(Handler())
        last = Global()
    """
    status, output = run(tmp_path, source)
    assert status == 1 and "Make it from atexit" in output, output


def test_children_of_multiprocessing_fail_too(tmp_path):
    source = """
        import multiprocessing, sys
        import numpy as np, plait

        def child(tag, status, results):
            comm = plait.init(rank=0, size=1)
            comm.send(np.ones(3), 0, tag)
            comm.recv(np.ones(3), 0, async_op=True)
            results.put(bytes(1 << 20))  # A later finaliser waits until this is out.
            if status is not None:
                sys.exit(status)

        if __name__ == "__main__":
            for method in ("fork", "forkserver", "spawn"):
                context, statuses = multiprocessing.get_context(method), []
                for case in [(0, None), (1, None), (1, 0), (1, 4)]:
                    results = context.Queue()
                    (process := context.Process(target=child, args=(*case, results))).start()
                    results.get(timeout=30)
                    process.join()
                    statuses.append(process.exitcode)
                print(method, statuses)
    """
    status, output = run(tmp_path, source, "-B", program=[sys.executable])
    assert status == 0 and output.count("[0, 1, 1, 4]") == 3, output


LATE_CALLS = """
    import logging, sys, weakref

    def report(when):
        try:
            print(when, *calls[when](), flush=True)
        except BaseException as error:
            print(when, repr(error), flush=True)

    class Handler(logging.Handler):
        def close(self):
            report("handler")

    class Global:
        def __del__(self):
            report("global")

    # All three come before Plait, and so have their turn after its exit handler.
    handler = Handler()
    last = Global()
    weakref.finalize(logging, report, "finalizer")

    import numpy as np, plait

    comm = plait.init()
    mine = np.array([comm.rank + 1])
    # Each is the first call of its kind.
    calls = {
        "finalizer": lambda: comm.all_reduce(mine.copy()),
        "handler": lambda: comm.broadcast(mine.copy(), root=1),
        "global": lambda: [
            comm.reduce_scatter(mine.repeat(2), async_op=True).wait()[0],
            comm.all_gather_object({"array": mine})[1]["array"][0],
            comm.all_reduce(0.5),
        ],
    }
"""


def test_collectives_work_for_as_long_as_python_code_runs(tmp_path):
    status, output = run(tmp_path, LATE_CALLS)
    lines = sorted(line.rpartition("] ")[2] for line in output.splitlines())
    assert status == 0 and lines == sorted(["finalizer 3", "handler 2", "global 3 2 1.0"] * 2), (
        output
    )
