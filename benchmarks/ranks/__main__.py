"""One rank: `python -m ranks SOCKET CORES PROGRAM [ARGUMENT ...]`, started by harness/jobs.py.

CORES has sets of cores, which are dealt to the ranks: `0,1` pins two ranks, and `0+1` does not.
"""

import importlib
import os
import sys


def from_launcher(*names: str) -> int:
    return next(int(os.environ[name]) for name in names if name in os.environ)


def serve(program: object, rank: int, address: str) -> None:
    """Call the methods that the driver names. In between, sleep in `read`, using no core."""
    # Imported late, so that the start-up program does not find them loaded for free.
    import json
    import socket

    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        link.sendall(f"{rank}\n".encode())
        for line in link.makefile():
            method, arguments = json.loads(line)
            link.sendall(json.dumps(getattr(program, method)(*arguments)).encode() + b"\n")


def main(address: str, cores: str, name: str, *arguments: str) -> None:
    rank = from_launcher("OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK")
    size = from_launcher("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE")
    # Before any library loads: threads inherit the mask, and Plait reads it to decide on spinning.
    sets = cores.split(",")
    os.sched_setaffinity(0, map(int, sets[rank % len(sets)].split("+")))
    program = importlib.import_module(f"ranks.{name}").Rank(rank, size, *arguments)
    serve(program, rank, address)
    program.close()


main(*sys.argv[1:])
