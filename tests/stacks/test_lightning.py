"""Lightning's Trainer and Fabric, as docs/guides/frameworks.md shows them."""

from contextlib import closing

import pytest

from tests.stacks.training import EXAMPLES, WEIGHTS, losses_in, python, torchrun
from tests.support.shell import Shell
from tests.support.traces import calls_in

EXAMPLE = EXAMPLES / "lightning_trainer.py"
TRACED = {"PLAIT_TRACE": "trace.json"}

FABRIC = """
import torch
from lightning import Fabric
from lightning.fabric.strategies import DDPStrategy

strategy = DDPStrategy(process_group_backend=sys.argv[1])
fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy)
fabric.launch()
torch.manual_seed(0)
model = torch.nn.Linear(6, 1)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
for step, batch in enumerate(torch.randn(3, 2, 6)):
    optimizer.zero_grad()
    loss = model(batch[rank]).square().sum()
    fabric.backward(loss)
    optimizer.step()
    fabric.print(f"step {step}: loss {fabric.all_reduce(loss.detach()):.6f}")
# Lightning divides a sum by itself on Gloo, and asks any other backend for the average.
fabric.print("mean", fabric.all_reduce(torch.tensor([3, -3, 4]) * rank).tolist())
"""


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The losses of one process, without Plait."""
    with closing(Shell(tmp_path_factory.mktemp("alone"))) as shell:
        output = python(shell, EXAMPLE, "--devices", 1, "--backend", "default", env=TRACED)
        assert not (shell.folder / "trace.json").exists()
    return losses_in(output)


@pytest.mark.parametrize(
    ("arguments", "env"),
    [([], {}), (["--backend", "default"], {"PLAIT_REPLACE_GLOO": "1"})],
    ids=["named", "replacing_gloo"],
)
def test_the_trainer_has_the_losses_of_one_process(shell, alone, arguments, env):
    output = python(shell, EXAMPLE, "--devices", 2, *arguments, env=TRACED | env)
    assert losses_in(output) == pytest.approx(alone, abs=1e-5)
    for rank in range(2):
        calls = calls_in(shell.folder / "trace.json", rank)
        assert calls[f"all_reduce(float32[{WEIGHTS}], sum)"] == len(alone)


def test_fabric_has_gloos_results(shell):
    script = shell.script(FABRIC)
    expected = torchrun(shell, 2, script, "gloo")
    output = torchrun(shell, 2, script, "plait", env=TRACED)
    assert losses_in(output) == pytest.approx(losses_in(expected), abs=1e-5)
    assert output.partition("mean ")[2] == expected.partition("mean ")[2] != ""
    assert calls_in(shell.folder / "trace.json")["all_reduce(float32[7], sum)"] == 3
