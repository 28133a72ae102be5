"""Two Ray actors make a communicator: python ray_actors.py"""

import numpy as np
import ray

import plait


@ray.remote(num_cpus=1)
class Worker:
    def __init__(self, rank, size):
        self.comm = plait.init(rank=rank, size=size)

    def add(self, value):
        return self.comm.all_reduce(np.full(1000, value))[0], self.comm.local_size


ray.init(include_dashboard=False)
workers = [Worker.remote(rank, 2) for rank in range(2)]
total, here = ray.get([worker.add.remote(rank + 1.0) for rank, worker in enumerate(workers)])[0]
print(f"{len(workers)} ranks, {here} of them here, sum to {total:g}")
