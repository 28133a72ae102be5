"""Launches a communicator's kernels, on the memory that its ranks have mapped."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from plait._native import ROUTING_FLAWS
from plait.compiler.plan import Plan
from plait.errors import RoutingError
from plait.gpu import layout
from plait.gpu.choice import Way
from plait.gpu.device import Device, Launcher, PeerMemory, define
from plait.gpu.source import Arithmetic, Form, Lengths, chunk_unit, kernel_source
from plait.topology import Topology


class Launch(NamedTuple):
    """All that calls of one kind and length have in common."""

    launcher: Launcher
    plan: Plan
    digest: int
    channels: int
    lanes: int
    turn_bytes: int  # Of a chunk.
    unit: int

    def turns(self, longest: int) -> int:
        chunk = -(-longest // (self.plan.parts * self.unit)) * self.unit
        return -(-chunk // self.turn_bytes) or 1


def stamp_of(sequence: int, digest: int) -> int:
    """As a signed integer. plait/gpu/steps/wires.py says what it is for."""
    stamp = (sequence & 0xFFFFFFFF) << 32 | (digest + sequence * 0x9E3779B1) & 0xFFFFFFFF
    return stamp - (stamp >> 63 << 64)


@dataclass
class Kernels:
    device: Device
    rank: int
    topology: Topology
    memory: PeerMemory
    memories: list[int]  # The address of each rank's.

    def __post_init__(self) -> None:
        self.board_memory: torch.Tensor = self.device.host_memory(layout.BOARD_BYTES).zero_()
        self.board = self.board_memory.numpy().view(np.uint64)
        self.places = self.board_memory.data_ptr(), *self.memories
        self._plans: dict[Way, Plan] = {}
        self._launchers: dict[object, Launcher] = {}

    def prepare(
        self, way: Way, longest: int, arithmetic: Arithmetic | None, lengths: Lengths
    ) -> Launch:
        if way not in self._plans:
            self._plans[way] = way.plan(self.rank)
        plan, channels = self._plans[way], way.channels(longest)
        if not (plan.reduces or plan.precision):
            arithmetic = None  # One kernel moves all types.
        key = plan.digest, arithmetic, lengths
        if key not in self._launchers:
            form = Form(plan, len(self.memories), way.wire_channels, arithmetic, lengths)
            self._launchers[key] = self.device.load(define(kernel_source(form)))
        lanes, turn_bytes = max(len(plan.lanes), 1), channels * plan.slice_bytes
        digest = (plan.digest + channels) % (1 << 64)
        return Launch(
            self._launchers[key], plan, digest, channels, lanes, turn_bytes, chunk_unit(plan)
        )

    def run(
        self, launch: Launch, stamp: int, source: int, target: int, longest: int, *lengths: int
    ) -> None:
        turns = launch.turns(longest)
        launch.launcher(
            launch.channels, launch.lanes, stamp, source, target, turns, *self.places, *lengths
        )

    def helper(self, function: Any, **constants: object) -> Launcher:
        """For a kernel that is no plan."""
        key = function, *map(str, constants.values())
        if key not in self._launchers:
            self._launchers[key] = self.device.load(function, **constants)
        return self._launchers[key]

    def take_flaws(self) -> RoutingError | None:
        """Those of the routed calls that have run since the last look."""
        words = self.board[layout.FLAWS // 8 :]
        if not words.any():
            return None
        found = {rank: word for rank, word in enumerate(words.tolist()) if word}
        words[list(found)] = 0
        rank, word = min(found.items())
        flaw = ROUTING_FLAWS[(word & 0xFF) - 1]
        return RoutingError(
            f"in call {word >> 32}, rank {rank} had {flaw}, and sent no rows", found
        )

    def unread(self) -> list[int]:
        """The peers that have sent a message which no kernel has taken, once all have ended."""
        if self.board[layout.STOP // 8]:
            return []
        words, found = self.memory.own.view(torch.int64), set()
        for peer, protocol in product(range(len(self.memories)), layout.SLOTS):
            if peer != self.rank:
                inbox = layout.first_inbox(self.rank, peer, protocol)
                number = int(words[(inbox + layout.RECEIVED) // 8]) + 1
                slot = number % layout.SLOTS[protocol] * layout.SLOT_BYTES[protocol]
                flag = int(words[(inbox + layout.FIRST_SLOT + slot) // 8])
                if flag and (flag >> 32) % (1 << 32) == number % (1 << 32):
                    found.add(peer)
        return sorted(found)

    def stop(self) -> None:
        """End every wait, now and later."""
        self.board[layout.STOP // 8] = 1
