"""The plug-in under vLLM itself. `make test-vllm` installs vLLM and runs this file."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from contextlib import closing
from importlib.util import find_spec

import pytest

from plait.runtime.launcher.environment import free_port
from testbed import vllm_nodes
from tests.support.shell import ROOT, Shell, wait_until

if not find_spec("vllm"):
    pytest.skip("`make test-vllm` runs these", allow_module_level=True)

pytestmark = pytest.mark.timeout(1500)

DEADLINE = 600  # Seconds for a process, which may have to compile a model.
CORES = sorted(os.sched_getaffinity(0))[:2]
EXAMPLE = ROOT / "examples" / "vllm_generate.py"
ON = {"PLAIT_VLLM": "1", "PLAIT_TRACE": "trace.json"}
LAYERS, TOKENS = 6, 24  # Of the example's model and text.
TENSOR = ["-tp=2", "--enforce-eager"]
PIPELINE = ["-tp=1", "-pp=2"]  # Compiled, since vLLM 0.32's eager pipelines fail on a CPU.


class Run:
    """A process whose output goes to a file, since vLLM's would fill a pipe."""

    def __init__(self, shell, *arguments, env, place=None):
        self.log = shell.folder / f"{len(list(shell.folder.glob('*.log')))}.log"
        program = [*(place.prefix() if place else []), sys.executable]
        cores = [CORES[place.number % 2]] if place else CORES
        env = vllm_nodes.variables(cores, place) | {"VLLM_CACHE_ROOT": "cache"} | env
        for path in env.keys() & {"VLLM_CACHE_ROOT", "PLAIT_TRACE"}:
            env[path] = str(shell.folder / env[path])
        with self.log.open("w") as log:
            self.process = shell.start(
                *arguments, program=program, env=env, stdout=log, stderr=subprocess.STDOUT
            )

    def output(self, status=0):
        self.process.wait(DEADLINE)
        output = self.log.read_text()
        assert self.process.returncode == status, output[-6000:]
        return output

    def text(self):
        return re.search(r"^Text: (.*)", self.output(), re.MULTILINE)[1]


def start_rank(shell, program, rank, size, env=ON):
    return Run(shell, "-m", "tests.stacks.vllm_ranks", program, rank, size, shell.folder, env=env)


def run_ranks(shell, program, size):
    for rank in [start_rank(shell, program, rank, size) for rank in range(size)]:
        rank.output()


def traced(shell, rank, communicator="", field="name"):
    """How often Plait ran each call for `rank`, on communicators whose names begin so."""
    lines = (shell.folder / "trace.json").read_text().splitlines()
    events = [json.loads(line[1:]) for line in lines if line.endswith("}")]
    tracks = {
        event["tid"]
        for event in events
        if event["name"] == "thread_name" and event["args"]["name"].startswith(communicator)
    }
    return Counter(
        (event | event["args"])[field]
        for event in events
        if event["ph"] == "X" and event["pid"] == rank + 1 and event["tid"] in tracks
    )


@pytest.fixture(scope="module")
def model():
    from huggingface_hub import snapshot_download

    files = ["*.json", "merges.txt", "*.safetensors"]
    return f"--model={snapshot_download('distilbert/distilgpt2', allow_patterns=files)}"


@pytest.fixture(scope="module")
def own_text(model, tmp_path_factory):
    """Of two ranks without the plug-in. Each kind of parallelism rounds in its own way."""
    found = {}

    def text(*options):
        if options not in found:
            with closing(Shell(tmp_path_factory.mktemp("own"))) as shell:
                found[options] = Run(shell, EXAMPLE, model, *options, env={}).text()
        return found[options]

    return text


def test_every_operation_and_a_clean_end(shell):
    run_ranks(shell, "operations", 3)
    collectives = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "gather"}
    assert traced(shell, 1, "vllm tp").keys() >= {*collectives, "broadcast", "send", "recv"}


def test_the_collectives_compile_into_one_graph(shell):
    run_ranks(shell, "compiled", 2)
    collectives = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all"}
    assert traced(shell, 1, "vllm tp").keys() == collectives


def test_a_dead_rank_is_named(shell):
    survivor, victim = (start_rank(shell, "death", rank, 2) for rank in range(2))
    victim.output(-signal.SIGKILL)
    assert re.search(r'PeerLostError: .*rank 1.*"vllm tp:0"', survivor.output(1))


def test_a_rank_without_the_setting_is_named(shell):
    start_rank(shell, "start_only", 1, 2, env={})
    output = start_rank(shell, "start_only", 0, 2, ON | {"PLAIT_TIMEOUT": "10"}).output(1)
    assert "Every node must have PLAIT_VLLM=1" in output
    assert "StallError: start-up waited 10 s for rank 1" in output


def test_another_platform_gets_only_its_cpu_groups_replaced(shell):
    run_ranks(shell, "cpu_groups_of_a_gpu", 2)
    calls = " ".join(traced(shell, 1, field="call"))
    assert "bfloat16[77]" in calls and "bfloat16[78]" in calls


def test_the_settings_and_the_plugin_reach_spawned_engines(shell):
    listed = {"VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY": "MINE_", "MINE_TOO": "1"}
    start_rank(shell, "write_config", 0, 1, ON | listed | {"PLAIT_TOKEN": "x"}).output()
    run_ranks(shell, "engine", 2)
    assert traced(shell, 1)["all_reduce"] == 2


def test_a_compiled_model_gives_the_same_text(shell, model):
    """The runs share vLLM's cache, where the first leaves a graph with vLLM's own operators."""
    own = Run(shell, EXAMPLE, model, env={"PLAIT_TRACE": "trace.json"}).text()
    assert not (shell.folder / "trace.json").exists()
    assert Run(shell, EXAMPLE, model, env=ON).text() == own
    assert traced(shell, 0, "vllm tp")["all_reduce"] >= 2 * LAYERS * TOKENS
    assert len(list(shell.folder.glob("cache/torch_compile_cache/torch_aot_compile/*"))) == 2


def test_a_pipeline_gives_the_same_text(shell, model, own_text):
    run = Run(shell, EXAMPLE, model, *PIPELINE, env=ON)
    assert run.text() == own_text(*PIPELINE)
    assert traced(shell, 0, "vllm pp")["send"] >= TOKENS


@pytest.mark.parametrize(
    ("options", "call"), [(TENSOR, "all_reduce"), (PIPELINE, "send")], ids=["tensor", "pipeline"]
)
def test_two_hosts_give_the_same_text(shell, cluster, model, own_text, options, call):
    expected = own_text(*options)
    first, second = places = [cluster.container(), cluster.container()]
    common = [model, "--kv-cache-memory-bytes=268435456", *options]
    common += vllm_nodes.options(places)
    Run(shell, *vllm_nodes.HEADLESS, *common, "--node-rank=1", env=ON, place=second)
    assert Run(shell, EXAMPLE, *common, env=ON, place=first).text() == expected
    assert traced(shell, 0)[call] >= TOKENS


def test_a_server_with_experts_on_two_ranks_agrees_with_transformers(shell):
    import torch
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    widths = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    rest = {"num_hidden_layers": 2, "max_position_embeddings": 128, "initializer_range": 0.2}
    mixtral = MixtralForCausalLM(MixtralConfig(**widths, **counts, **rest, eos_token_id=None))
    mixtral.save_pretrained(shell.folder / "mixtral")
    prompt = [5, 6, 7, 8, 9]
    expected = mixtral.eval().generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)

    port = free_port()
    options = ["--host=127.0.0.1", f"--port={port}", "--api-server-count=1", "-dp=2"]
    options += ["--skip-tokenizer-init", "--dtype=float32", "--kv-cache-memory-bytes=16777216"]
    run = Run(shell, *vllm_nodes.SERVE, "mixtral", "--enforce-eager", *options, env=ON)

    def has_started():
        assert run.process.poll() is None, run.log.read_text()[-6000:]
        return "Application startup complete" in run.log.read_text()

    wait_until(has_started, DEADLINE, pause=1)
    request = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE)) as server:
        headers = {"Content-Type": "application/json"}
        server.request("POST", "/v1/completions", json.dumps(request), headers)
        answer = json.load(server.getresponse())
    assert prompt + answer["choices"][0]["token_ids"] == expected[0].tolist()
    wait_until(lambda: traced(shell, 1, "vllm dp")["reduce_scatter"] >= 8, pause=1)
