"""The example's model, timed token by token, with its collectives, bare barriers or neither."""

import copy
import time
from functools import partial

import torch
import torch.distributed as dist
from gpt2_tensor_parallel import GPT2, PROMPT, load_tokenizer

from ranks.bare import Bare


class Rank:
    def __init__(self, rank: int, size: int, backend: str, model: str, *loop: str) -> None:
        """`loop` is the bare loop's library and memory."""
        torch.set_num_threads(1)
        dist.init_process_group(backend)
        self.prompt = load_tokenizer(model).encode(PROMPT).ids
        whole = GPT2(model, rank, size)
        skipped = copy.copy(whole)  # The very same weights, in the same pages.
        skipped.sum_over_ranks = lambda x: x
        skipped.stack_over_ranks = lambda x: x[None]
        self.models = {"whole": whole, "skipped": skipped}
        if loop:
            barrier = Bare(rank, *loop)
            spin = partial(barrier.code.bare_barrier, barrier.shared.ctypes.data, rank)
            self.models["barriers"], self.barrier = copy.copy(whole), barrier
            self.models["barriers"].sum_over_ranks = lambda x: (spin(), x)[1]

    def prefill(self, variant: str, count: int) -> tuple[float, int]:
        """The seconds, and the token that follows."""
        model, tokens = self.models[variant], (self.prompt * count)[:count]
        dist.barrier()
        start = time.perf_counter()
        token = next(model.generate(tokens))
        return time.perf_counter() - start, token

    def decode(self, variants: list[str], count: int) -> dict[str, dict[str, list]]:
        """Decode with each variant, taking turns at every token so that all see one machine."""
        streams = {name: self.models[name].generate(self.prompt) for name in variants}
        results = {name: {"tokens": [], "seconds": []} for name in variants}
        for position in range(count):
            for name in variants if position % 2 else reversed(variants):
                dist.barrier()  # Without collectives the ranks drift; the next turn must not pay.
                start = time.perf_counter()
                token = next(streams[name])
                results[name]["seconds"].append(time.perf_counter() - start)
                results[name]["tokens"].append(token)
        return results

    def close(self) -> None:
        dist.destroy_process_group()
