"""The section that times tensor-parallel GPT-2."""

from argparse import Namespace
from collections import defaultdict
from contextlib import ExitStack
from operator import truediv
from statistics import fmean, median

from jobs import Job
from report import Figure, Result

TOKENS = 24
ALONE, GLOO, PLAIT = "1 rank", "2 ranks, Gloo", "2 ranks, Plait"
SKIPPED = "2 ranks, collectives skipped"


def gpt2(options: Namespace) -> Result:
    contenders = options.contenders or ["gloo", "plait"]
    model = options.model or "openai-community/gpt2"
    first, each, tokens = defaultdict(list), defaultdict(list), defaultdict(list)
    with ExitStack() as stack:

        def start(name: str, ranks: int, backend: str) -> Job:
            return stack.enter_context(Job(name, ranks, ["gpt2", backend, model]))

        # One rank, the reference for tokens and time, owes nothing to Plait and pays for no calls.
        turns = [(start(ALONE, 1, "gloo"), {"skipped": ALONE})]
        if "gloo" in contenders:
            turns.append((start(GLOO, 2, "gloo"), {"whole": GLOO}))
        if any(name.startswith("plait") for name in contenders):
            turns.append((start(PLAIT, 2, "plait"), {"whole": PLAIT, "skipped": SKIPPED}))

        for job, variants in turns:
            job.ask("decode", list(variants), 3)  # Every library's first calls are slow.
        for _ in range(options.rounds or 9):
            for job, variants in turns:
                answers = job.ask("decode", list(variants), TOKENS)
                for variant, name in variants.items():
                    ranks = [answer[variant] for answer in answers]
                    first[name].append(max(rank["seconds"][0] for rank in ranks) * 1e3)
                    each[name].append(max(fmean(rank["seconds"][1:]) for rank in ranks) * 1e3)
                    tokens[name] += [rank["tokens"] for rank in ranks]

    differing = {
        name: max(sum(a != b for a, b in zip(run, tokens[ALONE][0], strict=True)) for run in runs)
        for name, runs in tokens.items()
        if name != SKIPPED
    }
    result = Result(
        f"Greedy decoding of {TOKENS} tokens with {model}, one thread a rank",
        ["", "First token, ms", "Per token, ms", "Tokens unlike 1 rank's"],
        [[name, median(first[name]), median(each[name]), differing.get(name)] for name in each],
        samples={"first_ms": dict(first), "each_ms": dict(each)},
    )
    if PLAIT in each:
        excess = 100 * (median(map(truediv, each[PLAIT], each[SKIPPED])) - 1)
        result.figures = [
            Figure("GPT-2 tokens unlike one rank's", differing[PLAIT], "at most", 0),
            Figure("GPT-2 time per token beyond skipped collectives", excess, "at most", 15, "%"),
        ]
    return result
