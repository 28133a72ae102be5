"""DeepSpeed's ZeRO, as docs/guides/frameworks.md shows it."""

import os
import sysconfig
from contextlib import closing
from pathlib import Path

import pytest

from plait.bootstrap import root_address
from tests.stacks.training import EXAMPLES, WEIGHTS, losses_in, python, torchrun
from tests.support.shell import Shell
from tests.support.traces import calls_in

# The first run compiles DeepSpeed's shared-memory operator.
pytestmark = pytest.mark.timeout(600)

EXAMPLE = EXAMPLES / "deepspeed_zero.py"
ON_CPU = {"DS_ACCELERATOR": "cpu"}
TRACED = ON_CPU | {"PLAIT_TRACE": "trace.json"}
STEPS = 5

BOTH_ALL_REDUCES = """
import deepspeed, torch
from deepspeed import comm

deepspeed.init_distributed("plait")
for length, all_reduce in [(8, comm.all_reduce), (9, comm.inference_all_reduce)]:
    x = torch.full((length,), rank + 1.0)
    all_reduce(x)
    assert x.tolist() == [3] * length
"""


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    """The losses on Gloo. A stage changes where things are kept, and not their values."""
    with closing(Shell(tmp_path_factory.mktemp("gloo"))) as shell:
        output = torchrun(shell, 2, EXAMPLE, "--stage", 1, "--backend", "default", env=TRACED)
        assert not (shell.folder / "trace.json").exists()
    return losses_in(output)


def launch(shell, *arguments, env):
    """With DeepSpeed's launcher, which alone sets up its shared memory, and never removes it."""
    launcher = Path(sysconfig.get_path("scripts"), "deepspeed")
    with root_address.reserve() as reserved:
        port = reserved.getsockname()[1]
        place = ["--master_addr", "127.0.0.1", "--master_port", port, "--hostfile", "none"]
        try:
            return python(shell, launcher, "--num_accelerators", 2, *place, *arguments, env=env)
        finally:
            own = f"deepspeed_allreduce_buffer_{os.getuid()}_127.0.0.1_{port}_*"
            for segment in Path("/dev/shm").glob(own):
                segment.unlink()


def check_traffic(shell, stage):
    for rank in range(2):
        calls = calls_in(shell.folder / "trace.json", rank)
        gradients = "reduce_scatter" if stage == 3 else "all_reduce"
        assert calls[f"{gradients}(float32[{WEIGHTS}], sum)"] == STEPS
        # In its first step, stage 3 gathers the weights layer by layer.
        assert calls[f"all_gather(float32[{WEIGHTS // 2}])"] == STEPS - (stage == 3)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_stage_has_gloos_losses(shell, on_gloo, stage):
    output = torchrun(shell, 2, EXAMPLE, "--stage", stage, env=TRACED)
    assert losses_in(output) == pytest.approx(on_gloo, abs=1e-5)
    check_traffic(shell, stage)


def test_an_unchanged_script_under_deepspeeds_launcher(shell, on_gloo):
    output = launch(
        shell, EXAMPLE, "--backend", "default", env=TRACED | {"PLAIT_REPLACE_GLOO": "1"}
    )
    assert losses_in(output) == pytest.approx(on_gloo, abs=1e-5)
    check_traffic(shell, 3)


@pytest.mark.skipif("avx2" not in Path("/proc/cpuinfo").read_text(), reason="it needs AVX2")
def test_the_all_reduce_for_inference_bypasses_plait(shell):
    launch(shell, shell.script(BOTH_ALL_REDUCES), env=TRACED)
    assert calls_in(shell.folder / "trace.json") == {"all_reduce(float32[8], sum)": 1}
