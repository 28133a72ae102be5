"""The Trainer and Accelerate, which on a CPU ask for Gloo unless a group exists already."""

import pytest
import torch

SCRIPT = ("-m", "tests.frameworks.examples.hugging_face")


@pytest.mark.long
@pytest.mark.timeout(600)
def test_both_ways_in_match_one_process(shell, python, torchrun):
    python(*SCRIPT, "alone.pt")
    _, expected = torch.load(shell.folder / "alone.pt")
    for name, arguments, env in [
        ("replaced.pt", [], {"PLAIT_REPLACE_GLOO": "1"}),
        ("explicit.pt", ["plait"], {}),
    ]:
        done = torchrun(2, *SCRIPT, name, *arguments, env=env)
        assert done.stderr.count(b"Plait serves the requests for Gloo") == len(env)
        served_by, results = torch.load(shell.folder / name)
        assert served_by == "plait"
        torch.testing.assert_close(results, expected, atol=1e-5, rtol=1e-5)
