"""Launches a communicator's kernels, on the memory that its ranks have mapped."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from plait._native import ROUTING_ERRORS
from plait.compiler.plan import Plan, chunk_multiple
from plait.errors import RoutingError
from plait.gpu import layout
from plait.gpu.device import Device, Launcher, PeerMemory
from plait.gpu.executor.tables import TableStore
from plait.gpu.table import step_table
from plait.gpu.variants import Arithmetic, Lengths, Variant, variant_of
from plait.planner.targets.gpu import GpuCandidate, Unsuitable
from plait.topology import Topology

_NO_COUNTS = (0,) * layout.COLUMNS


class Launch(NamedTuple):
    """All that calls of one kind and length have in common."""

    launcher: Launcher
    plan: Plan
    digest: int
    channels: int
    lanes: int
    lengths: Lengths
    table: int  # The step table's address.
    arguments: tuple[int, ...]  # Those of the kernel that follow the lengths.

    def cut(self, longest: int) -> tuple[int, int, int]:
        """The turns for a block of this length, and the bytes of its chunks and of their slices.

        Chunks are the same as the engine's. Slices are whole lines, and so whole scale blocks.
        """
        plan, channels = self.plan, self.channels
        multiple = chunk_multiple(plan.precision)
        chunk = -(-longest // (plan.parts * multiple)) * multiple
        room = min(-(-chunk // (channels * layout.LINE)) * layout.LINE, plan.slice_bytes)
        return -(-chunk // (channels * plan.slice_bytes)) or 1, chunk, room


def stamp_of(sequence: int, digest: int) -> int:
    """As a signed integer. plait/gpu/primitives/waits.py says what it is for."""
    stamp = (sequence & 0xFFFFFFFF) << 32 | (digest + sequence * 0x9E3779B1) & 0xFFFFFFFF
    return stamp - (stamp >> 63 << 64)


@dataclass
class Kernels:
    device: Device
    rank: int
    topology: Topology
    memory: PeerMemory
    memories: list[int]  # The address of each rank's.
    blocks: int = layout.MAX_BLOCKS  # The most that every rank's GPU has resident at once.

    def __post_init__(self) -> None:
        self.status_memory: torch.Tensor = self.device.host_memory(layout.STATUS_BYTES).zero_()
        self.status = self.status_memory.numpy().view(np.uint64)
        self.status_address = self.status_memory.data_ptr()
        distances = torch.tensor(layout.peer_distances(self.rank, self.memories), device="cpu")
        self.memory.own[layout.PEERS :][: distances.nbytes].copy_(distances.view(torch.uint8))
        self._store = TableStore(self.device)
        self._plans: dict[GpuCandidate, Plan] = {}
        self._tables: dict[tuple[int, bool], tuple[int, int, int]] = {}
        self._launchers: dict[object, Launcher] = {}

    def load(self, variant: Variant) -> Launcher:
        from plait.gpu.compiling import constants_of
        from plait.gpu.primitives.kernel import run_plan

        return self.helper(run_plan, **constants_of(variant, self.device.unrolling))

    def prepare(
        self, candidate: GpuCandidate, longest: int, arithmetic: Arithmetic | None, lengths: Lengths
    ) -> Launch:
        if candidate not in self._plans:
            self._plans[candidate] = candidate.plan(self.rank)
        plan, channels = self._plans[candidate], candidate.channels(longest)
        if candidate.lanes * channels > self.blocks:
            raise Unsuitable(f"only {self.blocks} of a kernel's thread blocks can run at once")
        launcher = self.load(variant_of(plan, arithmetic, lengths))
        key = plan.digest, bool(arithmetic and arithmetic.averages)
        if key not in self._tables:
            table = step_table(plan, candidate.batches[self.rank], averages=key[1])
            self._tables[key] = self._store.add(table), table.lane_bytes, table.width
        address = self._tables[key][0]
        arguments = (
            *(self.memories[self.rank], self.status_address, *self._tables[key]),
            *(plan.parts, plan.slice_bytes, chunk_multiple(plan.precision)),
            *(
                plan.scratch_chunks * plan.slice_bytes,
                candidate.wire_channels,
                int(plan.is_alltoallv),
            ),
            0 if plan.is_alltoallv else plan.input_blocks,
        )
        digest, lanes = (plan.digest + channels) % (1 << 64), max(len(plan.lanes), 1)
        return Launch(launcher, plan, digest, channels, lanes, lengths, address, arguments)

    def upload(self, launch: Launch) -> None:
        """Enqueue the copy of its step table, unless that is on the GPU already."""
        if launch.table in self._store.pending:
            self._store.upload(launch.table)

    def run(
        self, launch: Launch, stamp: int, source: int, target: int, longest: int, *lengths: int
    ) -> None:
        """With counts, `lengths` are the blocks'. An alltoallv has the input's and output's."""
        self.upload(launch)
        turns, chunk, room = launch.cut(longest)
        counts = _NO_COUNTS
        if launch.lengths is Lengths.COUNTED:
            ranks, longest = len(self.memories), -1
            padding = _NO_COUNTS[: layout.MAX_RANKS - ranks]
            counts = lengths[:ranks] + padding + lengths[-ranks:] + padding
        call = stamp, source, target, turns, longest, chunk, room
        launch.launcher(launch.channels, launch.lanes, *call, *launch.arguments, counts)

    def helper(self, function: Any, **constants: object) -> Launcher:
        """For a kernel that is no plan."""
        key = function, *map(str, constants.values())
        if key not in self._launchers:
            self._launchers[key] = self.device.load(function, **constants)
        return self._launchers[key]

    def take_routing_error(self) -> RoutingError | None:
        """Those of the dynamic calls that have run since the last look."""
        words = self.status[layout.ERROR_CODES // 8 :]
        if not words.any():
            return None
        found = {rank: word for rank, word in enumerate(words.tolist()) if word}
        words[list(found)] = 0
        rank, word = min(found.items())
        cause = ROUTING_ERRORS[(word & 0xFF) - 1]
        return RoutingError(
            f"in call {word >> 32}, rank {rank} had {cause}, and sent no rows", found
        )

    def unread(self) -> list[int]:
        """The peers that have sent a message which no kernel has taken, once all have ended."""
        if self.status[layout.STOP // 8]:
            return []
        words, found = self.memory.own.view(torch.int64), set()
        for peer, protocol in product(range(len(self.memories)), layout.SLOTS):
            if peer != self.rank:
                inbox = layout.first_inbox(self.rank, peer, protocol)
                number = int(words[(inbox + layout.RECEIVED) // 8]) + 1
                slot = number % layout.SLOTS[protocol] * layout.SLOT_BYTES[protocol]
                flag = int(words[(inbox + layout.FIRST_SLOT + slot) // 8])
                if flag and ((flag >> 32) - number) % layout.NUMBERS == 0:
                    found.add(peer)
        return sorted(found)

    def stop(self) -> None:
        """End every wait, now and later."""
        self.status[layout.STOP // 8] = 1
