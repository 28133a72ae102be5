"""The sections that time vLLM's CPU backend, with and without the plug-in."""

import random
import time
from argparse import Namespace
from collections import defaultdict
from contextlib import ExitStack
from operator import truediv
from pathlib import Path
from statistics import median

from harness.jobs import BENCHMARKS, Job, JobError, Launcher, two_cores
from harness.layouts import Place, new_cluster
from harness.report import Figure, Result

from testbed import vllm_nodes

HOME = BENCHMARKS.parent / "build" / "vllm"
PYTHON = HOME / "venv" / "bin" / "python"
PLAIT, SHARED, GLOO = "Plait", "vLLM's shared memory", "Gloo"

# The number of prompts, the tokens in each, and the tokens that each is continued by.
DECODING = "1 prompt, 64 new tokens"
LOADS = {
    DECODING: (1, 8, 64),
    "16 prompts, 16 new tokens": (16, 8, 16),
    "Prefill of 512": (1, 512, 1),
}
SPIN_SECONDS = 1.1  # vLLM's processes spin for a second after their last message.


def one_host(options: Namespace) -> Result:
    return _compare("one host", SHARED, 1, options, {SHARED: [], PLAIT: []})


def two_hosts(options: Namespace) -> Result:
    with new_cluster() as cluster:
        places = {name: [cluster.container(), cluster.container()] for name in (GLOO, PLAIT)}
        return _compare("two hosts", GLOO, 2, options, places)


def _compare(
    where: str, rival: str, target: float, options: Namespace, places: dict[str, list[Place]]
) -> Result:
    model = options.model or "distilbert/distilgpt2"
    folder = _download(model)
    times, texts = defaultdict(list), defaultdict(set)
    with ExitStack() as stack:
        jobs = [stack.enter_context(_start(name, folder, places[name])) for name in places]
        for job in jobs:
            if set(used := job.ask("communicators")[0]) != {job.name}:
                raise JobError(f"the job for {job.name} runs on {used}")
            for shape in LOADS.values():
                job.ask("generate", *shape)
        order = random.Random(0)
        for _ in range(options.rounds or (15 if rival == GLOO else 21)):
            for job in order.sample(jobs, len(jobs)):
                time.sleep(SPIN_SECONDS)
                job.ask("generate", 1, 8, 4)  # It wakes the job, and refills the caches.
                for load, shape in LOADS.items():
                    seconds, found = job.ask("generate", *shape)[0]
                    times[load, job.name].append(seconds * 1e3)
                    # Timing decides how several prompts are batched, and so how they round.
                    if len(found) == 1:
                        texts[load].add(found[0])

    ratios = {load: median(map(truediv, times[load, rival], times[load, PLAIT])) for load in LOADS}
    differing = sum(len(found) - 1 for found in texts.values())
    return Result(
        f"vLLM with {model}, 2 tensor-parallel ranks on {where}",
        ["", f"{rival}, ms", "Plait, ms", f"{rival} / Plait"],
        [
            [load, median(times[load, rival]), median(times[load, PLAIT]), ratios[load]]
            for load in LOADS
        ],
        [
            Figure(f"vLLM on {where}: texts that differ", differing, "at most", 0),
            Figure(
                f"vLLM on {where}: {rival} / Plait, decoding", ratios[DECODING], "at least", target
            ),
        ],
        {f"{load}: {name}, ms": rounds for (load, name), rounds in times.items()},
    )


def _download(model: str) -> str:
    """Here, because the hosts have no way to the Hub."""
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return model
    return snapshot_download(model, allow_patterns=["*.json", "merges.txt", "*.safetensors"])


def _start(name: str, folder: str, places: list[Place]) -> Job:
    cores = two_cores()
    options = [
        f"--model={folder}",
        "--tensor-parallel-size=2",
        f"--kv-cache-memory-bytes={1 << 28}",
        "--no-enable-prefix-caching",  # Or only the first round would have a prefill.
        "--worker-extension-cls=ranks.frameworks.serving.Inspection",
        *(vllm_nodes.options(places) if places else []),
    ]
    common = {
        "PLAIT_VLLM": str(int(name == PLAIT)),
        "VLLM_CACHE_ROOT": str(HOME / "cache" / f"{len(places) or 1}-hosts"),
        "WORLD_SIZE": str(len(places) or 1),
    }
    launchers = [
        Launcher(
            [*(place.prefix() if place else []), str(PYTHON)],
            vllm_nodes.variables([cores[node]] if place else cores, place)
            | common
            | {"RANK": str(node)},
        )
        for node, place in enumerate(places or [None])
    ]
    program = ["frameworks.serving", ",".join(map(str, cores)), *options]
    return Job(name, len(launchers), program, launchers)
