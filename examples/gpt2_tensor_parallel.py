"""Greedy decoding with GPT-2, each layer split over the ranks.

    python examples/gpt2_tensor_parallel.py                    # one rank
    plait run -n 2 examples/gpt2_tensor_parallel.py            # two, on Plait
    plait run -n 2 examples/gpt2_tensor_parallel.py --backend gloo

torchrun starts it too. It needs torch, safetensors, tokenizers and huggingface_hub.

A rank holds some of the attention heads, of the MLP's hidden units and of the vocabulary. Each
token costs two small all-reduces a layer, one after the other, so their latency decides whether
another rank helps.
"""

import argparse
import json
import os
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, scaled_dot_product_attention

MODEL = "openai-community/gpt2"
PROMPT = "The best way to make two computers work together is"


def locate(model: str, name: str) -> str:
    """One of the model's files, from a local folder or else from the Hugging Face Hub."""
    return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)


def load_tokenizer(model: str):
    tokenizer = Tokenizer.from_file(locate(model, "tokenizer.json"))
    # From tokenizers 1.0 on, only a compiled tokenizer encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


class GPT2:
    """One rank's share of the model."""

    def __init__(self, model: str, rank: int, size: int) -> None:
        config = json.loads(Path(locate(model, "config.json")).read_text())
        self.size, self.layers, self.context = size, config["n_layer"], config["n_positions"]
        self.epsilon = config["layer_norm_epsilon"]
        if size > config["n_head"]:
            raise ValueError(f"{model} has {config['n_head']} heads, too few for {size} ranks")
        self.head_width = config["n_embd"] // config["n_head"]

        def share(weight: Tensor, axis: int, unit: int = 1) -> Tensor:
            units = weight.unflatten(axis, (-1, unit)).tensor_split(size, axis)[rank]
            return units.flatten(axis, axis + 1)

        self.weights = {}
        for name, weight in load_file(locate(model, "model.safetensors")).items():
            last = weight.dim() - 1
            if "c_attn" in name:  # Queries, keys and values lie side by side.
                parts = [share(part, last, self.head_width) for part in weight.chunk(3, last)]
                weight = torch.cat(parts, last)
            elif "c_fc" in name:
                weight = share(weight, last)
            elif name.endswith("c_proj.weight"):
                weight = share(weight, 0, self.head_width if "attn" in name else 1)
            elif name.endswith("c_proj.bias") and rank != 0:
                weight = torch.zeros_like(weight)  # The sum over ranks must count it once.
            self.weights[name.removeprefix("transformer.")] = weight.to(torch.float32, copy=True)

        self.vocabulary = share(self.weights["wte.weight"], 0)
        self.first_token = int(share(torch.arange(config["vocab_size"]), 0)[0])

    def sum_over_ranks(self, x: Tensor) -> Tensor:
        dist.all_reduce(x)
        return x

    def stack_over_ranks(self, x: Tensor) -> Tensor:
        stacked = x.new_empty(self.size * len(x))
        dist.all_gather_single(stacked, x)
        return stacked.view(self.size, -1)

    def linear(self, name: str, x: Tensor) -> Tensor:
        return torch.addmm(self.weights[f"{name}.bias"], x, self.weights[f"{name}.weight"])

    def norm(self, name: str, x: Tensor) -> Tensor:
        scale, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return layer_norm(x, scale.shape, scale, bias, self.epsilon)

    def attention(self, name: str, x: Tensor, cache: Tensor, start: int) -> Tensor:
        end = start + len(x)
        qkv = self.linear(f"{name}.c_attn", x).view(len(x), 3, 1, -1, self.head_width)
        qkv = qkv.permute(1, 2, 3, 0, 4)  # (3, batch, head, position, width)
        cache[..., start:end, :] = qkv[1:]
        keys, values = cache[..., :end, :]
        # After the prompt there is one query at a time, and it may see every key.
        mixed = scaled_dot_product_attention(qkv[0], keys, values, is_causal=start == 0)
        return self.linear(f"{name}.c_proj", mixed[0].transpose(0, 1).flatten(1))

    def mlp(self, name: str, x: Tensor) -> Tensor:
        hidden = gelu(self.linear(f"{name}.c_fc", x), approximate="tanh")
        return self.linear(f"{name}.c_proj", hidden)

    def likeliest(self, x: Tensor) -> int:
        """Ranks exchange only their best logit and its token, not the whole distribution."""
        logit, index = (self.vocabulary @ x).max(0)
        offers = self.stack_over_ranks(torch.stack([logit, index + self.first_token]))
        return int(offers[offers[:, 0].argmax(), 1])

    def new_caches(self) -> Tensor:
        """Room for every layer's keys and values."""
        heads = len(self.weights["h.0.attn.c_proj.weight"]) // self.head_width
        return torch.empty(self.layers, 2, 1, heads, self.context, self.head_width)

    def forward(self, tokens: list[int], caches: Tensor, start: int = 0) -> Tensor:
        """The last hidden state of each token. `caches` holds the `start` tokens before them."""
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][start:][: len(tokens)]
        for layer, cache in enumerate(caches):
            h = f"h.{layer}"
            part = self.attention(f"{h}.attn", self.norm(f"{h}.ln_1", x), cache, start)
            x += self.sum_over_ranks(part)
            x += self.sum_over_ranks(self.mlp(f"{h}.mlp", self.norm(f"{h}.ln_2", x)))
        return self.norm("ln_f", x)

    @torch.inference_mode()
    def generate(self, tokens: list[int]) -> Iterator[int]:
        """Yield the tokens that follow, until the context is full."""
        caches, start = self.new_caches(), 0
        while (end := start + len(tokens)) <= self.context:
            start, tokens = end, [self.likeliest(self.forward(tokens, caches, start)[-1])]
            yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Greedy decoding with tensor-parallel GPT-2.")
    parser.add_argument("--backend", choices=["plait", "gloo"], default="plait")
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a local folder")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--threads", type=int, default=1, help="for each rank")
    parser.add_argument("--json", action="store_true", help="report as JSON")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    if "RANK" in os.environ:
        dist.init_process_group(args.backend)
    else:
        dist.init_process_group(args.backend, store=dist.HashStore(), rank=0, world_size=1)
    rank, size = dist.get_rank(), dist.get_world_size()
    model = GPT2(args.model, rank, size)
    tokenizer = load_tokenizer(args.model)
    prompt = tokenizer.encode(args.prompt).ids
    if not prompt or not 2 <= args.tokens <= model.context - len(prompt):
        parser.error(f"give a prompt and at least 2 --tokens, {model.context} at most together")

    dist.barrier()  # A peer that is still loading is not part of the first token's time.
    tokens, times = [], [time.perf_counter()]
    for token in islice(model.generate(prompt), args.tokens):
        tokens.append(token)
        times.append(time.perf_counter())
    dist.destroy_process_group()

    text = tokenizer.decode(prompt + tokens)
    first, each = (times[1] - times[0]) * 1e3, (times[-1] - times[1]) * 1e3 / (len(tokens) - 1)
    if rank == 0 and args.json:
        print(json.dumps({"text": text, "tokens": tokens, "first_ms": first, "each_ms": each}))
    elif rank == 0:
        print(f"{text}\n\n{size} rank(s) on {args.backend}")
        print(f"time to first token  {first:6.1f} ms\ntime per token       {each:6.1f} ms")


if __name__ == "__main__":
    main()
