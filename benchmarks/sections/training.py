"""The sections that time the fine-tuning example on each backend, and on one that does nothing."""

import random
from argparse import Namespace
from contextlib import ExitStack
from statistics import median

from harness.jobs import Job
from harness.report import Figure, Result

MODEL = "distilbert/distilgpt2"
NAMES = {"gloo": "Gloo", "plait": "Plait", "idle": "Collectives skipped"}
WARM_UP = 3  # Steps. DDP rebuilds its buckets in the second.


def ddp(options: Namespace) -> Result:
    return _finetune("DDP", options)


def fsdp2(options: Namespace) -> Result:
    return _finetune("FSDP2", options)


def _finetune(parallel: str, options: Namespace) -> Result:
    model, rounds = options.model or MODEL, options.rounds or 31
    times, losses = ({backend: [] for backend in NAMES} for _ in range(2))
    with ExitStack() as stack:
        setting = [parallel.lower(), model, options.allocator]
        jobs = [
            stack.enter_context(Job(name, 2, ["frameworks.finetuning", name, *setting]))
            for name in NAMES
        ]
        order = random.Random(0)
        for _ in range(WARM_UP + rounds):
            for job in order.sample(jobs, len(jobs)):
                starts, ends, loss = zip(*job.ask("step"), strict=True)
                times[job.name].append((max(ends) - min(starts)) * 1e3)
                losses[job.name].append(loss[0])

    times = {backend: steps[WARM_UP:] for backend, steps in times.items()}
    beyond = {
        backend: median(a - b for a, b in zip(times[backend], times["idle"], strict=True))
        for backend in ("gloo", "plait")
    }
    last = {backend: losses[backend][-1] for backend in beyond}
    gap = max(abs(a / b - 1) for a, b in zip(losses["plait"], losses["gloo"], strict=True))
    share = beyond["plait"] / beyond["gloo"]
    return Result(
        f"Fine-tuning {model} with {parallel}, 2 ranks, {options.allocator} allocator",
        ["", "A step, ms", "Beyond compute, ms", "Last loss"],
        [[name, median(times[b]), beyond.get(b), last.get(b)] for b, name in NAMES.items()],
        [
            Figure(f"{parallel}: largest relative difference from Gloo's loss", gap, "under", 1e-5),
            Figure(
                f"{parallel}: time beyond compute, as a share of Gloo's", share, "at most", 1 / 3
            ),
        ],
        {"step_ms": times, "losses": losses},
    )
