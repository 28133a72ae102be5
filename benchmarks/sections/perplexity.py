"""The section on what low precision costs GPT-2 in perplexity, and saves it in time.

Two hosts of one rank, on links of 1 Gbit/s, sum each layer's output in each precision.
"""

import math
import random
import re
from argparse import Namespace
from operator import truediv
from pathlib import Path
from statistics import fmean, median

from harness.jobs import Job, JobError
from harness.layouts import new_cluster, placed
from harness.report import Figure, Result

from sections.network import RATE

MODEL = "openai-community/gpt2"
WINDOWS = 8
WINDOW, PROMPT = 1024, 512  # Tokens.
PRECISIONS = ("exact", "bf16", "int8", "fp8")
SKIPPED = "sums skipped"
ADVICE = """\
The usual text is Alice's Adventures in Wonderland as in the Canterbury corpus, which is also
testdata/alice29.txt of https://github.com/google/snappy. Any other in UTF-8 will do."""


def read_text(path: Path) -> str:
    """With each paragraph on one line: GPT-2 was not trained on hard line breaks."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error.strerror}.\n{ADVICE}") from None
    except UnicodeDecodeError as error:
        raise JobError(f"{path} is not in UTF-8 (at byte {error.start}). Convert it.") from None
    paragraphs = (" ".join(each.split()) for each in re.split(r"\n\s*\n", text))
    return "\n\n".join(filter(None, paragraphs))


def first_windows(job: Job, text: str, count: int) -> list[list[int]]:
    tokens = job.ask("encode", text)[0]
    if len(tokens) < count * WINDOW:
        raise JobError(f"The text has {len(tokens):,} tokens, and needs {count * WINDOW:,}.")
    return [tokens[start : start + WINDOW] for start in range(0, count * WINDOW, WINDOW)]


def window_losses(job: Job, precision: str, windows: list[list[int]]) -> list[float]:
    answers = [job.ask("loss", precision, window) for window in windows]
    if any(len(set(by_rank)) > 1 for by_rank in answers):
        raise JobError(f"the ranks' losses differ in {precision}: {answers}")
    return [by_rank[0] for by_rank in answers]


def prefill_times(job: Job, prompt: list[int], count: int) -> dict[str, list[float]]:
    """Milliseconds from the first rank's start to the last one's end. The hosts share a clock."""
    times: dict[str, list[float]] = {name: [] for name in (*PRECISIONS, SKIPPED)}
    for _ in range(1 + count):
        for name in random.sample(list(times), len(times)):
            spans = job.ask("prefill", None if name == SKIPPED else name, prompt)
            starts, ends = zip(*spans, strict=True)
            times[name].append(1e3 * (max(ends) - min(starts)))
    return {name: each[1:] for name, each in times.items()}  # The first round makes the plans.


def perplexity(options: Namespace) -> Result:
    text, program = read_text(options.text), ["frameworks.perplexity", MODEL]
    with new_cluster() as cluster:
        hosts = [cluster.host(rate=RATE) for _ in range(2)]
        # This job comes first because it can download the model, which the hosts cannot.
        with Job("1 rank", 1, program) as job:
            windows = first_windows(job, text, WINDOWS)
            alone = window_losses(job, "exact", windows)
        with Job("2 hosts", 2, program, placed(hosts, {"HF_HUB_OFFLINE": "1"})) as job:
            losses = {name: window_losses(job, name, windows) for name in PRECISIONS}
            times = prefill_times(job, windows[0][:PROMPT], options.rounds or 7)

    losses["1 rank"] = alone
    perplexities = {name: math.exp(fmean(each)) for name, each in losses.items()}
    change = {name: 100 * (each / perplexities["exact"] - 1) for name, each in perplexities.items()}
    rows = []
    for name in (*times, "1 rank"):
        quality, speed = [None, None], [None, None]
        if name in losses:
            quality = [f"{perplexities[name]:.4f}", f"{change[name]:+.4f}"]
        if name in times:
            speed = [median(times[name]), median(map(truediv, times["exact"], times[name]))]
        rows.append([name, *quality, *speed])
    best = min(("int8", "fp8"), key=lambda name: abs(change[name]))
    return Result(
        f"GPT-2 on 2 hosts at 1 Gbit/s, {len(windows) * WINDOW:,} tokens of {options.text.name}",
        ["Layer sums", "Perplexity", "Change, %", f"Prefill of {PROMPT} tokens, ms", "Speed-up"],
        rows,
        [
            Figure(f"Change in the best 8-bit mode, {best}", abs(change[best]), "under", 1, "%"),
            # They differ only in the order of float32 additions.
            Figure("Exact against 1 rank", abs(change["1 rank"]), "under", 0.001, "%"),
        ],
        {"loss_by_window": losses, "prefill_ms": times},
    )
