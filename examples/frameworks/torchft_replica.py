"""One replica of a torchft job, which goes on when replicas die and takes them back later.

    torchft_lighthouse --bind 127.0.0.1:29510 --min_replicas 2 &
    export TORCHFT_LIGHTHOUSE=http://127.0.0.1:29510
    for id in 0 1 2; do python examples/frameworks/torchft_replica.py $id & done

Kill a replica, and start it again: it gets the weights from another. A step's batch does not depend
on the number of replicas, so neither do the losses.
"""

import argparse
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from torch import nn
from torchft.checkpointing.pg_transport import PGTransport

from plait.torchft import ProcessGroupPlait

BATCH, FEATURES, HIDDEN = 12, 16, 64
TIMEOUT = timedelta(seconds=30)


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, FEATURES))


def batch_of(step):
    return torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(step))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("id")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--pause", type=float, default=0.1, help="seconds added to each step")
    parser.add_argument("--host", default="127.0.0.1", help="where the others reach this replica")
    options = parser.parse_args()

    group = ProcessGroupPlait(TIMEOUT)  # The one change: it was torchft.ProcessGroupGloo.

    model = make_model()
    store = dist.TCPStore(options.host, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        group,
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,  # Plain SGD has no state of its own.
        min_replica_size=2,
        use_async_quorum=False,  # A step's share of the batch depends on the quorum.
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
        replica_id=options.id,
        rank=0,
        world_size=1,
        hostname=options.host,
        store_addr=options.host,
        store_port=store.port,
    )
    optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.1))

    while manager.current_step() < options.steps:
        optimizer.zero_grad()  # Agrees on who takes part, and brings newcomers up to date.
        step, replicas = manager.current_step(), manager.num_participants()
        mine = batch_of(step)[manager.participating_rank() :: replicas]
        errors = (model(mine) - mine).square()
        loss = errors.sum() / (BATCH * FEATURES)
        loss.backward()
        time.sleep(options.pause)
        sums = [loss.detach(), *(weight.grad for weight in model.parameters())]
        for work in [manager.allreduce(x, reduce_op=dist.ReduceOp.SUM) for x in sums]:
            work.wait()
        optimizer.step()  # Does nothing if a replica was lost during the step.
        if manager.current_step() > step:
            print(f"step {step}: loss {loss.item():.6f} on {replicas} replicas", flush=True)
    manager.shutdown()
    group.shutdown()


if __name__ == "__main__":
    main()
