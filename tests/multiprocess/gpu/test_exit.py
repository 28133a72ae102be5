"""The end of a program that has used a GPU."""

import numpy as np
import pytest

import plait
from tests.multiprocess.gpu import ranks
from tests.multiprocess.gpu.ranks import array, tensor
from tests.support import job


def apart(rank):
    return {"PLAIT_HOST_ID": str(rank)}


def any_tag_and_an_unseen_failure(comm, issued):
    with pytest.warns(UserWarning, match="through the host"):
        if comm.rank:
            comm.send(tensor(np.full(3, 4.0)), 0, tag=9)
        else:
            comm.recv(x := tensor(np.zeros(3)), tag=None)
            assert (array(x) == 4).all()
    if comm.rank == 0:  # It calls first, so only `close` can tell it.
        comm.all_reduce(tensor(np.ones(3)), async_op=True)
    issued.wait()
    with pytest.raises(plait.MismatchError):
        if comm.rank:
            comm.all_reduce(tensor(np.ones(4)), async_op=True)
        comm.close()


def test_the_host_path_takes_any_tag_and_hides_no_failure_from_close():
    ranks.run(2, any_tag_and_an_unseen_failure, job.muster(2), env=apart)


def test_a_communicator_that_is_dropped_is_checked(shell):
    shell.deadline = 120
    script = shell.script("""
        import plait, torch

        def main():
            comm = plait.init()
            comm.all_reduce(torch.ones(3 + comm.rank), async_op=True)

        main()
    """)
    env = {"PLAIT_GPU": "interpreter", "PLAIT_TRANSPORT": "tcp"}
    done = shell.run("run", "-n", 2, script, env=env)
    assert done.returncode == 1 and b"ranks disagree" in done.stderr, done.stderr.decode()


def test_exit_handlers_may_use_the_gpu_and_a_later_finaliser_only_the_host(shell):
    shell.deadline = 120
    script = shell.script("""
        import atexit
        atexit.register(lambda: print("handler", comm.all_reduce(x).tolist()))
        import numpy as np, plait, torch

        class Global:
            def __del__(self):
                try:
                    comm.all_reduce(x)
                except plait.PlaitError as error:
                    print(error, comm.all_reduce(np.ones(1)).tolist(), flush=True)

        last, comm, x = Global(), plait.init(), torch.ones(2)
    """)
    done = shell.run("run", "-n", 2, script, env={"PLAIT_GPU": "interpreter"})
    counts = [done.stdout.count(text) for text in (b"handler [2.0, 2.0]", b"from __del__ [2.0]")]
    assert done.returncode == 0 and counts == [2, 2], done.stderr.decode()
