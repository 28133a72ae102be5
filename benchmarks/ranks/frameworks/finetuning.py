"""The fine-tuning example, a step at a time."""

import time

import finetune_distilgpt2 as example
import torch
import torch.distributed as dist

from ranks.frameworks import idle


class Rank:
    def __init__(
        self, rank: int, size: int, backend: str, parallel: str, model: str, allocator: str
    ) -> None:
        if allocator == "keeping":
            example.keep_freed_memory()
        # Without collectives FSDP2 computes on whatever memory held, and denormals would slow it.
        torch.set_flush_denormal(True)
        idle.register()
        dist.init_process_group(backend)
        sequences = example.load_sequences(model, None, example.LENGTH)
        self.run = example.Run(model, parallel, sequences, example.BATCH, example.LEARNING_RATE)

    def step(self) -> tuple[float, float, float]:
        """When it began and ended, by the clock that all ranks share, and its loss."""
        start = time.monotonic()
        loss = self.run.step()
        return start, time.monotonic(), loss

    def close(self) -> None:
        dist.destroy_process_group()
