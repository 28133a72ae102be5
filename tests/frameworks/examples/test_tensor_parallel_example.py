"""Tensor parallelism in transformers, as docs/guides/frameworks.md shows it."""

import runpy

import pytest

from tests.support.shell import ROOT
from tests.support.traces import calls_in

EXAMPLE = ROOT / "examples/frameworks/transformers_tensor_parallel.py"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@pytest.mark.parametrize(
    ("arguments", "env"),
    [
        pytest.param([], {}, id="named"),
        pytest.param(
            ["--backend", "default"],
            {"PLAIT_REPLACE_GLOO": "1"},
            id="replacing_gloo",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_two_ranks_decode_as_one_process_does(shell, monkeypatch, arguments, env):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    env = env | OFFLINE | {"PLAIT_TRACE": "trace.json"}
    ranks = shell.start("run", "-n", 2, "--no-label", EXAMPLE, *arguments, env=env)

    example = runpy.run_path(str(EXAMPLE))
    example["save_tiny_llama"](shell.folder / "model")
    model = example["AutoModelForCausalLM"].from_pretrained(shell.folder / "model")
    tokens, logits = example["decode"](model)

    done = shell.finish(ranks)
    assert done.returncode == 0, done.stderr.decode()
    printed = {name: rest for name, *rest in map(str.split, done.stdout.decode().splitlines())}
    assert list(map(int, printed["tokens"])) == tokens
    assert list(map(float, printed["logits"])) == pytest.approx(logits, abs=1e-4)

    width, sums = model.config.hidden_size, 2 * model.config.num_hidden_layers + 1
    for rank in range(2):
        calls = calls_in(shell.folder / "trace.json", rank)
        assert calls[f"all_reduce(float32[{3 * width}], sum)"] == sums  # The prompt's three tokens.
        assert calls[f"all_reduce(float32[{width}], sum)"] == sums * (len(tokens) - 1)
        assert sum(n for call, n in calls.items() if "all_gather" in call) == len(tokens)
