"""The section that times tensor-parallel GPT-2."""

from argparse import Namespace
from collections import defaultdict
from contextlib import ExitStack
from operator import truediv
from statistics import fmean, median

from harness.interleave import with_bare_loop
from harness.jobs import Job, JobError
from harness.report import Figure, Result

TOKENS, PREFILL = 24, 512
ALONE, GLOO, PLAIT = "1 rank", "2 ranks, Gloo", "2 ranks, Plait"
SKIPPED, BARRIERS = "2 ranks, collectives skipped", "2 ranks, a bare barrier for each sum"


def gpt2(options: Namespace) -> Result:
    contenders = options.contenders or ["gloo", "plait"]
    model = options.model or "openai-community/gpt2"
    first, each, tokens = defaultdict(list), defaultdict(list), defaultdict(list)
    prefills = defaultdict(list)
    with ExitStack() as stack:

        def start(name: str, ranks: int, backend: str) -> Job:
            make = with_bare_loop if backend == "plait" else Job
            return stack.enter_context(make(name, ranks, ["frameworks.gpt2", backend, model]))

        # One rank, the reference for tokens and time, owes nothing to Plait and pays for no calls.
        turns = [(start(ALONE, 1, "gloo"), {"skipped": ALONE})]
        if "gloo" in contenders:
            turns.append((start(GLOO, 2, "gloo"), {"whole": GLOO}))
        if any(name.startswith("plait") for name in contenders):
            variants = {"whole": PLAIT, "barriers": BARRIERS, "skipped": SKIPPED}
            turns.append((start(PLAIT, 2, "plait"), variants))

        for job, variants in turns:
            job.ask("decode", list(variants), 3)  # Every library's first calls are slow.
        ((_, expected),) = turns[0][0].ask("prefill", "whole", PREFILL)
        for _ in range(options.rounds or 21):
            for job, variants in turns:
                for variant in [key for key in variants if key != "skipped"]:
                    seconds, found = zip(*job.ask("prefill", variant, PREFILL), strict=True)
                    if variant == "whole" and set(found) != {expected}:
                        raise JobError(f"{job.name}: the prefill gave {found}, not {expected}")
                    prefills[variants[variant]].append(max(seconds) * 1e3)
                answers = job.ask("decode", list(variants), TOKENS)
                for variant, name in variants.items():
                    ranks = [answer[variant] for answer in answers]
                    first[name].append(max(rank["seconds"][0] for rank in ranks) * 1e3)
                    each[name].append(max(fmean(rank["seconds"][1:]) for rank in ranks) * 1e3)
                    tokens[name] += [rank["tokens"] for rank in ranks]

    differing = {
        name: max(sum(a != b for a, b in zip(run, tokens[ALONE][0], strict=True)) for run in runs)
        for name, runs in tokens.items()
        if name not in (SKIPPED, BARRIERS)
    }
    result = Result(
        f"Greedy decoding of {TOKENS} tokens with {model}, one thread a rank",
        [
            "",
            "First token, ms",
            "Per token, ms",
            f"Prefill of {PREFILL}, ms",
            "Tokens unlike 1 rank's",
        ],
        [
            [
                name,
                median(first[name]),
                median(each[name]),
                median(prefills[name]) if name in prefills else None,
                differing.get(name),
            ]
            for name in each
        ],
        samples={"first_ms": dict(first), "each_ms": dict(each)},
    )
    if PLAIT in each:
        excess = 100 * (median(map(truediv, each[PLAIT], each[BARRIERS])) - 1)
        result.figures = [
            Figure("GPT-2 tokens unlike one rank's", differing[PLAIT], "at most", 0),
            Figure("GPT-2 time per token beyond bare barriers", excess, "at most", 3, "%"),
        ]
    if PLAIT in each and GLOO in each:
        gain = 100 * (1 - median(map(truediv, prefills[PLAIT], prefills[GLOO])))
        result.figures.append(
            Figure("GPT-2 prefill time saved against Gloo", gain, "at least", 10, "%")
        )
    return result
