"""A rank for any launcher. It takes the steps that its arguments name, in order."""

import os
import socket
import sys
import time
from unittest import mock

import plait
from tests.support.network import note_shared_listeners

bound, sizes = [], []


def note_listeners():
    listen = socket.socket.listen

    def noting(listener, *arguments):
        if listener.family != socket.AF_UNIX:
            bound.append(listener.getsockname()[:2])
        listen(listener, *arguments)

    mock.patch.object(socket.socket, "listen", noting).start()
    note_shared_listeners(bound)


def first_rank():
    return "0" in map(os.environ.get, ("PMIX_RANK", "PMI_RANK", "SLURM_PROCID"))


note_listeners()
for step in sys.argv[1:]:
    if step == "init":
        comm = plait.init()
        assert comm.all_gather(comm.rank).tolist() == list(range(comm.size))
        # Had two jobs been mixed up, their ranks would differ in this.
        assert len(set(comm.all_gather_object(os.environ.get("JOB")))) == 1
        sizes.append(f"{comm.size}/{comm.local_size}")
    elif step == "mpi":
        from mpi4py import MPI

        sizes.append(f"mpi{MPI.COMM_WORLD.allreduce(1)}")
    elif step == "finalize":
        MPI.Finalize()
    elif step == "fork":
        if not (child := os.fork()):
            sys.exit()
        os.waitpid(child, 0)
    elif step == "inside":
        assert all(address.startswith("127.") for address, _ in bound), bound
    elif step == "port":
        assert comm.rank or bound[0][1] == int(os.environ["MASTER_PORT"]), bound
    elif step == "ports":
        assert {port for _, port in bound} in ({20000}, {20001}), bound
    elif step == "vanish":
        time.sleep(0 if first_rank() else 100)
    elif step.startswith("late"):
        time.sleep(1.5 * (step == ("late0" if first_rank() else "late1")))
    elif step == "no-libpmix":
        from plait.bootstrap.launchers import pmix

        mock.patch.object(pmix, "find_library", lambda: None).start()
    else:
        raise ValueError(step)
os.write(1, f"done {' '.join(sizes)}\n".encode())
