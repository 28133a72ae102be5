"""A PyTorch backend in Python, named "idle", whose collectives do nothing at all."""

import torch
import torch.distributed as dist


class Done(dist.Work):
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self.tensors = tensors

    def wait(self, timeout: object = None) -> bool:
        return True

    def get_future(self) -> torch.futures.Future:
        future = torch.futures.Future()
        future.set_result(self.tensors)
        return future


DONE = Done([])


class Idle(dist.ProcessGroup):
    """Its all-reduce is the cheapest that C++ callers survive: one work serves every call."""

    def __init__(self, _: object, rank: int, size: int, __: object) -> None:
        super().__init__(rank, size)

    def allreduce(self, tensors: list[torch.Tensor], opts: object) -> dist.Work:
        return DONE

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


class IdleInTraining(Idle):
    def allreduce(self, tensors: list[torch.Tensor], opts: object) -> dist.Work:
        return Done(tensors)  # DDP takes its gradients from the future.

    def allgather(self, outputs: list, inputs: list[torch.Tensor], opts: object) -> dist.Work:
        for part in outputs[0]:  # At start-up, DDP compares the ranks' numbers of parameters.
            part.copy_(inputs[0])
        return DONE

    def broadcast(self, *arguments: object) -> dist.Work:
        return DONE

    all_gather_single = reduce_scatter_single = broadcast


def register(kind: type[Idle]) -> None:
    dist.Backend.register_backend("idle", kind, devices=["cpu"])
