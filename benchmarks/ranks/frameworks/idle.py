"""A PyTorch backend in Python, named "idle", whose collectives do nothing at all."""

import torch
import torch.distributed as dist

from ranks.frameworks._compat import BackendBase


class Done(dist.Work):
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self.tensors = tensors

    def wait(self, timeout: object = None) -> bool:
        return True

    def get_future(self) -> torch.Future:
        future = torch.Future([])
        future.set_result(self.tensors)
        return future


DONE = Done([])


class Idle(BackendBase):
    """Its calls are the cheapest that C++ callers survive: one work serves all that it can."""

    def __init__(self, _: object, rank: int, size: int, __: object) -> None:
        super().__init__(rank, size)

    def allreduce(self, tensors: list[torch.Tensor], opts: dist.AllreduceOptions) -> dist.Work:
        return Done(tensors) if opts.asyncOp else DONE  # DDP takes its gradients from the future.

    def allgather(self, outputs: list, inputs: list[torch.Tensor], opts: object) -> dist.Work:
        if opts.asyncOp:  # At start-up, DDP compares the ranks' numbers of parameters.
            for part in outputs[0]:
                part.copy_(inputs[0])
        return DONE

    def broadcast(self, *arguments: object, opts: object = None) -> dist.Work:
        return DONE

    reduce = barrier = gather = scatter = alltoall = reduce_scatter = broadcast
    all_gather_single = reduce_scatter_single = all_to_all_single = broadcast

    def getBackendName(self) -> str:
        return "idle"

    def getGroupName(self) -> str:
        return self.given_name

    def setGroupName(self, name: str) -> None:
        self.given_name = name

    def getGroupDesc(self) -> str:
        return ""

    def setGroupDesc(self, description: str) -> None:
        pass


def register() -> None:
    dist.Backend.register_backend("idle", Idle, devices=["cpu"])
