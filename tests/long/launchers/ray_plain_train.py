"""Workers of Ray Train that have neither PyTorch's group nor its variables."""

import os

import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

import plait


def train():
    assert "RANK" not in os.environ
    assert plait.init().all_gather(ray.train.get_context().get_world_rank()).tolist() == [0, 1]


DataParallelTrainer(train, scaling_config=ray.train.ScalingConfig(num_workers=2)).fit()
print("the workers met")
