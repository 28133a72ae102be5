"""examples/gpt2_tensor_parallel.py gives the tokens that independent decoders give."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.frameworks.examples import tiny_gpt2

EXAMPLE = Path(__file__).parents[3] / "examples" / "gpt2_tensor_parallel.py"


def decode(python, launcher, *options):
    output = python(*launcher, EXAMPLE, "--json", *options).stdout.decode()
    report = json.loads(output[output.index("{") :])  # After the launcher's label.
    assert report["first_ms"] > 0 and report["each_ms"] > 0
    return report


def plait_run(ranks):
    return ["-m", "plait", "run", "-n", ranks]


@pytest.mark.parametrize(
    ("launcher", "backend"),
    [
        ([], "plait"),
        (plait_run(3), "plait"),
        pytest.param(plait_run(2), "gloo", marks=pytest.mark.long),
    ],
    ids=["alone", "3-plait", "2-gloo"],
)
def test_random_weights(python, tmp_path, launcher, backend):
    weights, tokens = tiny_gpt2.write(tmp_path), [7, 100, 42]
    for _ in range(24):
        tokens.append(tiny_gpt2.next_token(weights, tokens))
    assert len(set(tokens)) > 10, "so dull a model would hide mistakes"

    options = ["--model", tmp_path, "--prompt", "w7 w100 w42", "--tokens", 24]
    assert decode(python, launcher, "--backend", backend, *options)["tokens"] == tokens[3:]


@pytest.mark.long
def test_real_weights(python):
    try:
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            folder = Path(hf_hub_download("openai-community/gpt2", name)).parent
    except Exception as error:  # The Hub's client has no one base class for its failures.
        pytest.skip(f"cannot download openai-community/gpt2: {error!r}")

    # From greedy `generate` in Transformers 5.27.1.
    assert decode(python, plait_run(2), "--model", folder)["text"] == (
        "The best way to make two computers work together is to have a single computer that can "
        "run both programs simultaneously.\n\nThe first computer is the one that runs the program "
        "that runs the other. The second computer"
    )
