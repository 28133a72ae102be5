"""The operations that the back end does not have.

Left to PyTorch's base class, they fail with "No backend type associated with device type cpu",
which names neither the operation nor a remedy.
"""

from collections.abc import Callable
from typing import NoReturn


def _missing(operation: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f'The "plait" back end does not implement {operation}. It has all_reduce, broadcast, '
            "all_gather, all_gather_single, reduce_scatter_single and barrier. For the rest, pass "
            'group=torch.distributed.new_group(backend="gloo").'
        )

    return refuse


class MissingOperations:
    reduce = _missing("reduce")
    gather = _missing("gather")
    scatter = _missing("scatter")
    reduce_scatter = _missing("reduce_scatter of a list")
    alltoall = _missing("all_to_all")
    all_to_all_single = alltoall_base = _missing("all_to_all_single")
    send = _missing("send")
    recv = recv_anysource = _missing("recv")
    allreduce_coalesced = _missing("coalesced all_reduce")
    allgather_coalesced = _missing("coalesced all_gather")
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _missing(
        "coalesced or functional all_gather"
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _missing(
        "coalesced or functional reduce_scatter"
    )
    _start_coalescing = _end_coalescing = _missing("coalescing")
