"""The script that torchrun, mpirun and srun start. It names none of them."""

import numpy as np

import plait

with plait.init() as comm:
    total = comm.all_reduce(np.full(1000, comm.rank + 1.0))
    if comm.rank == 0:
        print(f"{comm.size} ranks, {comm.local_size} of them here, sum to {total[0]:g}")
