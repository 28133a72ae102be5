"""MSCCLang's collectives. The verifier checks the built-in ones, by the contract of their name."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

from plait.msccl.language.contents import Buffer, Buffers, Chunk, Content

if TYPE_CHECKING:
    from plait.msccl.language.program import MSCCLProgram

__all__ = [
    "AllGather",
    "AllReduce",
    "AllToAll",
    "Broadcast",
    "Collective",
    "ReduceScatter",
    "SendRecv",
]


class Collective:
    """For one of your own, define `init_buffers` and `check`."""

    name = "custom"

    def __init__(self, num_ranks: int, chunk_factor: int, inplace: bool) -> None:
        self.num_ranks = num_ranks
        self.chunk_factor = chunk_factor
        self.inplace = inplace

    def init_buffers(self) -> list[Buffers]:
        """For each rank, what `Buffer.input` and `Buffer.output` start with. None is nothing."""
        raise NotImplementedError(f"{type(self).__name__} must define init_buffers")

    def check(self, prog: MSCCLProgram) -> bool:
        """Whether `prog.buffers` ends as it should, beyond what the verifier proves."""
        return prog.is_proved()

    def get_buffer_index(self, rank: int, buffer: Hashable, index: int) -> tuple[Hashable, int]:
        """The one name of a place that has two in an in-place call."""
        return buffer, index

    def _of_one_length(self, inputs: list[Content | None]) -> Buffers:
        return {
            Buffer.input: inputs,
            Buffer.output: inputs if self.inplace else [None] * len(inputs),
        }


class AllReduce(Collective):
    name = "allreduce"

    def init_buffers(self) -> list[Buffers]:
        return [
            self._of_one_length([Chunk(rank, k, -1, k) for k in range(self.chunk_factor)])
            for rank in range(self.num_ranks)
        ]

    def get_buffer_index(self, rank: int, buffer: Hashable, index: int) -> tuple[Hashable, int]:
        return Buffer.input if self.inplace and buffer is Buffer.output else buffer, index


class AllGather(Collective):
    name = "allgather"

    def init_buffers(self) -> list[Buffers]:
        share = self.chunk_factor
        buffers: list[Buffers] = []
        for rank in range(self.num_ranks):
            inputs: list[Content | None] = [
                Chunk(rank, k, -1, rank * share + k) for k in range(share)
            ]
            outputs: list[Content | None] = [None] * (self.num_ranks * share)
            if self.inplace:
                outputs[rank * share : (rank + 1) * share] = inputs
            buffers.append({Buffer.input: inputs, Buffer.output: outputs})
        return buffers

    def get_buffer_index(self, rank: int, buffer: Hashable, index: int) -> tuple[Hashable, int]:
        if self.inplace and buffer is Buffer.input:
            return Buffer.output, rank * self.chunk_factor + index
        return buffer, index


class ReduceScatter(Collective):
    name = "reduce_scatter"

    def init_buffers(self) -> list[Buffers]:
        share = self.chunk_factor
        return [
            {
                Buffer.input: [
                    Chunk(rank, k, *divmod(k, share)) for k in range(self.num_ranks * share)
                ],
                **({} if self.inplace else {Buffer.output: [None] * share}),
            }
            for rank in range(self.num_ranks)
        ]

    def get_buffer_index(self, rank: int, buffer: Hashable, index: int) -> tuple[Hashable, int]:
        if self.inplace and buffer is Buffer.output:
            return Buffer.input, rank * self.chunk_factor + index
        return buffer, index


class AllToAll(Collective):
    name = "alltoall"

    def init_buffers(self) -> list[Buffers]:
        share = self.chunk_factor
        positions = range(self.num_ranks * share)
        return [
            self._of_one_length([Chunk(r, k, k // share, r * share + k % share) for k in positions])
            for r in range(self.num_ranks)
        ]


class Broadcast(Collective):
    name = "broadcast"

    def __init__(self, num_ranks: int, chunk_factor: int, inplace: bool, root: int) -> None:
        super().__init__(num_ranks, chunk_factor, inplace)
        self.root = root

    def init_buffers(self) -> list[Buffers]:
        chunks = [Chunk(self.root, k, -1, k) for k in range(self.chunk_factor)]
        return [
            self._of_one_length([chunk if rank == self.root else None for chunk in chunks])
            for rank in range(self.num_ranks)
        ]


class SendRecv(Collective):
    """Two ranks swap their inputs, which is a custom collective to the loaders."""

    def init_buffers(self) -> list[Buffers]:
        if self.num_ranks != 2:
            raise ValueError(f"SendRecv is for 2 ranks, not {self.num_ranks}")
        return [self._of_one_length([*self._input(rank)]) for rank in (0, 1)]

    def check(self, prog: MSCCLProgram) -> bool:
        return all(prog.buffers[rank][Buffer.output] == self._input(1 - rank) for rank in (0, 1))

    def _input(self, rank: int) -> list[Chunk]:
        return [Chunk(rank, k, 1 - rank, k) for k in range(self.chunk_factor)]
