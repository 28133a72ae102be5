"""The example's model, with its layer sums in any precision. Nothing else is ever quantized."""

import time

import torch
from gpt2_tensor_parallel import GPT2, load_tokenizer
from torch import Tensor

import plait


class Model(GPT2):
    def __init__(self, model: str, comm: plait.Communicator) -> None:
        super().__init__(model, comm.rank, comm.size)
        self.comm = comm
        self.precision: str | None = "exact"  # None skips the sums.

    def sum_over_ranks(self, x: Tensor) -> Tensor:
        return self.comm.all_reduce(x, precision=self.precision) if self.precision else x

    def stack_over_ranks(self, x: Tensor) -> Tensor:
        return self.comm.all_gather(x, precision="exact").view(self.size, -1)

    def surprises(self, x: Tensor, targets: list[int]) -> Tensor:
        """The negative log-likelihood of each row's target. A rank has only some of the logits."""
        own = (x @ self.vocabulary.T).logsumexp(1)
        chosen = (x * self.weights["wte.weight"][targets]).sum(1)
        return self.stack_over_ranks(own).logsumexp(0) - chosen


class Rank:
    def __init__(self, rank: int, size: int, model: str) -> None:
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        self.comm = plait.init()
        self.tokenizer = load_tokenizer(model)
        self.model = Model(model, self.comm)
        self.caches = self.model.new_caches()

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    def loss(self, precision: str, tokens: list[int]) -> float:
        """The mean surprise at each token but the first, given those before it."""
        self.model.precision = precision
        x = self.model.forward(tokens, self.caches)
        return float(self.model.surprises(x[:-1], tokens[1:]).double().mean())

    def prefill(self, precision: str | None, tokens: list[int]) -> tuple[float, float]:
        """When we began on a prompt, and when we had the token that follows it."""
        self.model.precision = precision
        self.comm.barrier()
        start = time.monotonic()
        self.model.likeliest(self.model.forward(tokens, self.caches)[-1])
        return start, time.monotonic()

    def close(self) -> None:
        self.comm.close()
