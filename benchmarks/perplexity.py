"""Measure what low precision costs tensor-parallel GPT-2 in perplexity, and saves it in time.

    python benchmarks/perplexity.py --text alice29.txt
    python benchmarks/perplexity.py --text book.txt --windows 16

Two hosts of one rank, on links of 1 Gbit/s, sum each layer's output in each precision. Hosts need
the privilege to make namespaces. Run nothing else meanwhile. The exit status is 1 if a target is
missed, and 2 if a job fails or the text is missing or too short.
"""

import argparse
import math
import random
import re
import sys
from operator import truediv
from pathlib import Path
from statistics import fmean, median

from command import open_console, rounds, run
from jobs import Job, JobError
from layouts import new_cluster, placed
from network import RATE
from report import Figure, Result, conclude

MODEL = "openai-community/gpt2"
WINDOW, PROMPT = 1024, 512  # Tokens.
PRECISIONS = ("exact", "bf16", "int8", "fp8")
SKIPPED = "sums skipped"
ADVICE = """\
The usual text is Alice's Adventures in Wonderland as in the Canterbury corpus, which is also
testdata/alice29.txt of https://github.com/google/snappy. Any other in UTF-8 will do."""


class TextError(Exception):
    """The text cannot be read, or is too short."""


def read_text(path: Path) -> str:
    """With each paragraph on one line: GPT-2 was not trained on hard line breaks."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TextError(f"Cannot read {path}: {error.strerror}.\n{ADVICE}") from None
    except UnicodeDecodeError as error:
        raise TextError(f"{path} is not in UTF-8 (at byte {error.start}). Convert it.") from None
    paragraphs = (" ".join(each.split()) for each in re.split(r"\n\s*\n", text))
    return "\n\n".join(filter(None, paragraphs))


def first_windows(job: Job, text: str, count: int) -> list[list[int]]:
    tokens = job.ask("encode", text)[0]
    if len(tokens) < count * WINDOW:
        raise TextError(
            f"The text has {len(tokens):,} tokens, but --windows {count} needs {count * WINDOW:,}. "
            "Give a longer --text or fewer --windows."
        )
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


def measure(options: argparse.Namespace) -> Result:
    text, program = read_text(options.text), ["perplexity", MODEL]
    with new_cluster() as cluster:
        hosts = [cluster.host(rate=RATE) for _ in range(2)]
        # This job comes first because it can download the model, which the hosts cannot.
        with Job("1 rank", 1, program) as job:
            windows = first_windows(job, text, options.windows)
            alone = window_losses(job, "exact", windows)
        with Job("2 hosts", 2, program, placed(hosts, {"HF_HUB_OFFLINE": "1"})) as job:
            losses = {name: window_losses(job, name, windows) for name in PRECISIONS}
            times = prefill_times(job, windows[0][:PROMPT], options.rounds)

    losses["1 rank"] = alone
    perplexity = {name: math.exp(fmean(each)) for name, each in losses.items()}
    change = {name: 100 * (each / perplexity["exact"] - 1) for name, each in perplexity.items()}
    rows = []
    for name in (*times, "1 rank"):
        quality, speed = [None, None], [None, None]
        if name in losses:
            quality = [f"{perplexity[name]:.4f}", f"{change[name]:+.4f}"]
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


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, required=True, metavar="FILE", help=ADVICE)
    add("--windows", type=rounds, default=8, help=f"of {WINDOW:,} tokens, from the text's start")
    add("--rounds", type=rounds, default=7, help="prefills in each precision")
    add("--json", action="store_true", help="JSON on standard output, tables on standard error")
    return parser.parse_args()


def main() -> int:
    options = parse()
    try:
        result = measure(options)
    except (JobError, TextError) as error:
        print(error, file=sys.stderr)
        return 2
    return conclude(open_console(options), result, options.json)


if __name__ == "__main__":
    run(main)
