"""examples/finetune_distilgpt2.py learns what one process learns, however it is spread."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.frameworks.examples import tiny_gpt2

EXAMPLE = Path(__file__).parents[3] / "examples" / "finetune_distilgpt2.py"

pytestmark = pytest.mark.long


def report(done):
    return json.loads(done.stdout)


def test_random_weights(python, torchrun, tmp_path):
    tiny_gpt2.write(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "gpt2", "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}'
    )
    (tmp_path / "text").write_text("\ufeff" + " ".join(f"w{n % 7}\r\n" for n in range(400)))
    options = [EXAMPLE, "--json", "--model", tmp_path, "--text", "text", "--length", 16]
    options += ["--steps", 6, "--learning-rate", 0.01]

    alone = report(python(*options, "--batch", 2))["losses"]
    assert alone[-1] < alone[0] / 2
    # Not on Gloo, where a rank now and then aborts as Python ends.
    for parallel in ("ddp", "fsdp2"):
        spread = report(torchrun(2, *options, "--parallel", parallel))
        assert spread["backend"] == "plait"
        assert spread["losses"] == pytest.approx(alone, rel=1e-3)


@pytest.mark.soak
def test_real_weights(torchrun):
    try:
        hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except Exception as error:  # The Hub's client has no one base class for its failures.
        pytest.skip(f"cannot download distilbert/distilgpt2: {error!r}")
    on_plait = report(torchrun(2, EXAMPLE, "--json", "--steps", 3, "--parallel", "fsdp2"))
    on_gloo = report(torchrun(2, EXAMPLE, "--json", "--steps", 3, "--backend", "gloo"))
    assert (on_plait["backend"], on_gloo["backend"]) == ("plait", "gloo")
    assert on_plait["losses"] == pytest.approx(on_gloo["losses"], rel=1e-4)
