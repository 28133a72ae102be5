"""Whatever arrays a program has passed, its end finalises its globals or flushes its files."""

import sys
import textwrap

import pytest

from tests.multiprocess.lifetime.scripts import run

TENSOR = "import torch; (x := torch.ones(3)).hook = lambda: 0"


@pytest.mark.parametrize(
    "call",
    [
        "comm.all_reduce(np.ones(3), algorithm=alone)",
        "comm.recv(np.ones(3).view(Array), 0, async_op=True)",
        "comm.recv(Array(3), 0, async_op=True)",
        "comm.recv(Array(3)[1:], 0, async_op=True)",
        "comm.recv(type('Bytes', (bytearray,), {'f': lambda _: 0})(3), 0, async_op=True)",
        pytest.param(f"{TENSOR}; comm.recv(x, 0, async_op=True)", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("is_imported", [False, True])
def test_no_call_keeps_a_programs_files_from_being_flushed(tmp_path, call, is_imported):
    source = f"""
        import numpy as np, plait

        @plait.algorithm(plait.AllReduce)
        def alone(p):
            p.chunk(0, plait.INPUT, 0).copy(0, plait.OUTPUT, 0)

        class Array(np.ndarray):
            def method(self): pass

        comm = plait.init(rank=0, size=1)
        log = open("log", "w")
        log.write("kept")
        {call}
    """
    if is_imported:
        (tmp_path / "training.py").write_text(textwrap.dedent(source))
        source = "import training"
    status, output = run(tmp_path, source, "-B", program=[sys.executable])
    assert (status, output, (tmp_path / "log").read_text()) == (0, "", "kept")


@pytest.mark.parametrize(
    "call",
    [
        "x = Array(3); x.name = 'w'; (work := comm.all_reduce(x, async_op=True)).wait()",
        "comm.broadcast(Bytes(3), 0)",
        "(work := comm.broadcast(Bytes(3), 0, async_op=True)).wait()",
        "(work := comm.all_gather(np.ones(3), out=[Array(3)], async_op=True)).wait()",
        "comm.recv(Array(3), 0, async_op=True)",
        pytest.param(
            f"{TENSOR}; (work := comm.all_reduce(x, async_op=True)).wait()", marks=pytest.mark.slow
        ),
        pytest.param(f"{TENSOR}; comm.recv(x, 0, async_op=True)", marks=pytest.mark.slow),
        pytest.param(
            "import torch; comm.all_reduce(type('T', (torch.Tensor,), {'f': lambda _: 0})(3))",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_globals_are_finalised_beside_a_finished_call_or_a_pending_receive(tmp_path, call):
    source = f"""
        import numpy as np, plait

        class Array(np.ndarray):
            def method(self): pass

        class Bytes(bytearray):
            def method(self): pass

        class Last:
            def __del__(self):
                print("finalised")

        comm, last = plait.init(rank=0, size=1), Last()
        {call}
    """
    assert run(tmp_path, source, "-B", program=[sys.executable]) == (0, "finalised\n")


def run_beside_a_pending_receive(tmp_path, lines):
    """The receive keeps the globals from being finalised, so only Plait can flush their files."""
    source = f"""
        import gzip, io, os, select, threading, time, numpy as np, plait

        class Array(np.ndarray):
            def method(self): pass

        def interrupt():
            raise KeyboardInterrupt

        def block_a_thread(wrap):
            _, writer = os.pipe()
            write = wrap(open(writer, "wb")).write
            threading.Thread(target=write, args=[os.urandom(1 << 22)], daemon=True).start()
            while select.select([], [writer], [], 0)[1]:  # Until the pipe is full.
                time.sleep(0.01)

        comm = plait.init(rank=0, size=1)
        {lines}
        log = open("log", "w")
        log.write("kept")
        work = comm.recv(Array(3)[1:], 0, async_op=True)
    """
    return run(tmp_path, source, "-B", program=[sys.executable])


@pytest.mark.parametrize(
    "obstacle",
    [
        "block_a_thread(lambda pipe: pipe)",
        "block_a_thread(lambda pipe: gzip.open(pipe, 'wb'))",
        "odd = type('Unhashable', (type,), {'__eq__': lambda *_: False})('Odd', (), {})()",
    ],
)
def test_flushing_at_exit_gets_past_other_objects(tmp_path, obstacle):
    assert run_beside_a_pending_receive(tmp_path, obstacle) == (0, "")
    assert (tmp_path / "log").read_text() == "kept"


def test_a_pipe_is_flushed_beside_an_idle_thread(tmp_path):
    lines = (
        "threading.Thread(target=time.sleep, args=[99], daemon=True).start(); "
        "pipe = open(os.dup(1), 'w'); pipe.write('sent')"
    )
    assert run_beside_a_pending_receive(tmp_path, lines) == (0, "sent")


def test_an_interrupted_flush_fails_the_process(tmp_path):
    lines = "f = type('F', (io.RawIOBase,), {'writable': lambda _: interrupt()})()"
    status, output = run_beside_a_pending_receive(tmp_path, lines)
    assert status == 1 and "KeyboardInterrupt" in output, output


@pytest.mark.slow
def test_what_a_late_callback_writes_is_flushed(tmp_path):
    pytest.importorskip("torch")
    lines = (
        "from plait.integrations.torch import threads; "
        "threads.start(lambda: (time.sleep(0.5), log.write(' late')))"
    )
    assert run_beside_a_pending_receive(tmp_path, lines) == (0, "")
    assert (tmp_path / "log").read_text() == "kept late"


def test_a_forked_child_does_not_flush_its_parents_files(tmp_path):
    source = """
        import multiprocessing, numpy as np, plait

        def child():
            global comm
            comm = plait.init(rank=0, size=1)
            comm.recv(np.ones(3), 0, async_op=True)

        log = open("log", "w")
        log.write("once")
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
    """
    assert run(tmp_path, source, "-B", program=[sys.executable]) == (0, "")
    assert (tmp_path / "log").read_text() == "once"


@pytest.mark.parametrize(
    "array", ["Pooled(1 << 20)", "Array(1 << 20); x.owner = Owner(x)", "Array(1 << 20)"]
)
def test_a_pending_sends_array_stays_whole_while_files_are_flushed(tmp_path, array):
    source = f"""
        import time, numpy as np, plait

        class Array(np.ndarray):
            def method(self): pass

        class Pooled(np.ndarray):
            def __del__(self):
                self.fill(0)

        class Owner:
            def __init__(self, array):
                self.array = array

            def __del__(self):
                self.array.fill(0)

        comm = plait.init()
        x = {array}
        if comm.rank:
            time.sleep(1)
            comm.recv(x, 0)
            print("least", np.asarray(x).min())
        else:
            log = open("log", "w")
            log.write("kept")
            x.fill(7)
            comm.send(x, 1, async_op=True)
    """
    status, output = run(tmp_path, source)
    assert status == 0 and "least 7.0" in output, output
    assert (tmp_path / "log").read_text() == "kept"
