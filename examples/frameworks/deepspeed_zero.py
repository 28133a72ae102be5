"""DeepSpeed's ZeRO, which shards the optimizer's state (stage 1), gradients (2) and weights (3).

    torchrun --nproc-per-node 2 examples/frameworks/deepspeed_zero.py --stage 3

A step's batch does not depend on the number of ranks, so neither do the losses.
"""

import argparse

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

STEPS, BATCH, FEATURES, HIDDEN = 5, 12, 16, 64


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--stage", type=int, choices=(1, 2, 3), default=3)
    parser.add_argument("--backend", default="plait", help='"default" leaves it to DeepSpeed')
    parser.add_argument("--local_rank", help="passed by the `deepspeed` launcher")
    options = parser.parse_args()

    if options.backend != "default":
        deepspeed.init_distributed(options.backend)  # The one change.

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, FEATURES))
    batches = torch.randn(STEPS, BATCH, FEATURES)
    # By default, stage 3 would keep weights as small as these whole on every rank.
    zero = {"stage": options.stage, "stage3_param_persistence_threshold": 0}
    zero |= {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=0.01),
        config={"train_batch_size": BATCH, "zero_optimization": zero},
    )

    rank, size = dist.get_rank(), dist.get_world_size()
    for step, batch in enumerate(batches):
        mine = batch[rank::size]
        loss = nn.functional.mse_loss(engine(mine), mine)
        engine.backward(loss)
        engine.step()
        dist.all_reduce(total := loss.detach().clone())
        if rank == 0:
            print(f"step {step}: loss {total.item() / size:.6f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
