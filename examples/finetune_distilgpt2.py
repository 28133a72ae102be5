"""Fine-tuning distilgpt2 with DistributedDataParallel or FSDP2.

    torchrun --nproc-per-node 2 examples/finetune_distilgpt2.py --parallel ddp
    torchrun --nproc-per-node 2 examples/finetune_distilgpt2.py --parallel fsdp2 --backend gloo

`plait run -n 2` starts it too. It needs torch and transformers. Nothing here knows of Plait but
the name that `--backend` gives to `init_process_group`.
"""

import argparse
import ctypes
import json
import os
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH, LEARNING_RATE = 1, 64, 5e-5


def keep_freed_memory() -> None:
    """A step allocates over a gigabyte. Left to itself, glibc gives that back to the kernel, and
    the next step spends up to half of its time in page faults, whatever the backend."""
    trim_threshold, most_mappings, most_arenas = -1, -4, -8
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, -1)
        mallopt(most_mappings, 0)
        mallopt(most_arenas, 1)  # Or the buffers of Gloo's threads would still be given back.


def load_sequences(model: str, path: Path | None, length: int) -> Tensor:
    """A text file's tokens, or else those of Python's own help, in shuffled rows of `length`."""
    text = path.read_text("utf-8-sig") if path else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(model).encode(text, verbose=False))
    rows = tokens[: len(tokens) // length * length].view(len(tokens) // length, length)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def parallelize(model: nn.Module, parallel: str) -> nn.Module:
    if parallel == "ddp":
        return DistributedDataParallel(model, gradient_as_bucket_view=True)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    return model


class Run:
    """One rank's part of the training."""

    def __init__(self, model: str, parallel: str, sequences: Tensor, batch: int, rate: float):
        disable_progress_bar()
        pretrained = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
        self.model = parallelize(pretrained, parallel)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), rate, fused=True)
        self.sequences, self.batch, self.steps = sequences, batch, 0
        torch.manual_seed(dist.get_rank())  # For dropout.

    def step(self) -> float:
        """Returns the mean loss of all ranks."""
        first = (self.steps * dist.get_world_size() + dist.get_rank()) * self.batch
        tokens = self.sequences[torch.arange(first, first + self.batch) % len(self.sequences)]
        logits = self.model(tokens[:, :-1], use_cache=False).logits
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        total = loss.detach()
        dist.all_reduce(total)
        return total.item() / dist.get_world_size()


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2 on several ranks.")
    parser.add_argument("--backend", choices=["plait", "gloo"], default="plait")
    parser.add_argument("--parallel", choices=["ddp", "fsdp2"], default="ddp")
    parser.add_argument("--model", default=MODEL, help="a GPT-2 on the Hub, or a local folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's own help")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=BATCH, help="sequences for each rank")
    parser.add_argument("--length", type=int, default=LENGTH, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=LEARNING_RATE)
    parser.add_argument("--json", action="store_true", help="report as JSON")
    args = parser.parse_args()
    keep_freed_memory()
    if min(args.steps, args.batch, args.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    try:
        sequences = load_sequences(args.model, args.text, args.length)
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read the text or the tokenizer: {error}")
    if not len(sequences):
        parser.error(f"the text has fewer than {args.length} tokens")

    if "RANK" in os.environ:
        dist.init_process_group(args.backend)
    else:
        dist.init_process_group(args.backend, store=dist.HashStore(), rank=0, world_size=1)
    run = Run(args.model, args.parallel, sequences, args.batch, args.learning_rate)
    speaks, losses, times = dist.get_rank() == 0, [], []
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        losses.append(run.step())
        times.append((time.perf_counter() - start) * 1e3)
        if speaks and not args.json:
            print(f"step {step:3}  loss {losses[-1]:.4f}  {times[-1]:6.0f} ms", flush=True)

    backend, each = dist.get_backend(), statistics.median(times)
    if speaks and args.json:
        print(json.dumps({"backend": backend, "losses": losses, "step_ms": each}))
    elif speaks:
        print(
            f"{args.parallel} on {backend}, {dist.get_world_size()} rank(s): {each:.0f} ms a step"
        )
    # If DDP holds the last reference to a Gloo group, it can deadlock with Gloo's threads.
    del run
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
