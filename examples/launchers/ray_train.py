"""Ray Train's workers know their rank and size already: python ray_train.py"""

import numpy as np
import ray
from ray.train import ScalingConfig
from ray.train.torch import TorchTrainer

import plait


def train():
    with plait.init() as comm:
        total = comm.all_reduce(np.full(1000, comm.rank + 1.0))
        if comm.rank == 0:
            print(f"{comm.size} ranks, {comm.local_size} of them here, sum to {total[0]:g}")


ray.init(include_dashboard=False)
TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2)).fit()
