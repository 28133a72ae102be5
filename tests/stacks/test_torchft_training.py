"""Training on `plait.torchft`: under torchft's Manager, and in the example."""

import runpy
import sys
import time
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchft
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo, LocalSGD

from plait.torchft import ProcessGroupPlait
from tests.stacks import replicas
from tests.stacks.replicas import HOST, TIMEOUT, die
from tests.stacks.training import EXAMPLES, LOCAL_AND_QUIET, losses_in
from tests.support import job
from tests.support.shell import read_until
from tests.support.traces import calls_in

# Under a Manager, with a real lighthouse.

LIGHTHOUSE = f"{HOST}:29510"
STEPS, FATAL_STEP = 5, 2


def make_manager(rank, group, model, **options):
    if rank == 0:
        timing = {"join_timeout_ms": 30_000, "heartbeat_timeout_ms": 3000}
        replicas.keep(LighthouseServer(bind=LIGHTHOUSE, min_replicas=2, **timing))
    store = replicas.keep(dist.TCPStore(HOST, 0, is_master=True, wait_for_workers=False))
    return torchft.Manager(
        group,
        model.load_state_dict,
        model.state_dict,
        min_replica_size=2,
        replica_id=str(rank),
        rank=0,
        world_size=1,
        hostname=HOST,
        store_addr=HOST,
        store_port=store.port,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        **options,
    )


def train(rank, kind, method, dies, ready):
    """Replicas start with different weights, so the first step also transfers a checkpoint."""

    class Mortal(kind):
        def allreduce(self, tensors, opts):
            if rank == 2 and dies == "in_a_step" and manager.current_step() == FATAL_STEP:
                die()
            return super().allreduce(tensors, opts)

    torch.manual_seed(rank)
    model = forward = torch.nn.Linear(6, 3)
    optimizer, context = torch.optim.SGD(model.parameters(), lr=0.1), nullcontext()
    manager = make_manager(rank, Mortal(TIMEOUT), model, use_async_quorum=method == "ddp")
    if method == "ddp":
        forward = torchft.DistributedDataParallel(manager, model)
        optimizer = torchft.Optimizer(manager, optimizer)
    elif method == "local_sgd":
        context = LocalSGD(manager, model, optimizer, sync_every=2)
    else:
        outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9)
        context = DiLoCo(manager, [model], optimizer, outer, sync_every=2, pin_memory=False)
    ready.wait()
    time.sleep(1)  # The lighthouse waits for every replica whose heartbeat it has had.
    with context:
        while manager.current_step() < STEPS:
            if rank == 2 and dies == "between_steps" and manager.current_step() == FATAL_STEP:
                die()
            optimizer.zero_grad()
            forward(torch.randn(4, 6)).square().mean().backward()
            optimizer.step()
    assert manager.num_participants() == 2
    manager.shutdown()
    return model.weight.tolist()


@pytest.mark.parametrize(
    ("method", "dies"),
    [
        ("ddp", "between_steps"),
        ("ddp", "in_a_step"),
        ("local_sgd", "in_a_step"),
        ("diloco", "in_a_step"),
    ],
)
def test_training_through_a_death_has_gloos_weights(cluster, tmp_path, method, dies):
    def run(kind):
        env = {"PLAIT_TRACE": str(tmp_path / "trace.json")}
        arguments = (kind, method, dies, job.muster(3))
        return replicas.run(cluster, 3, train, *arguments, env=env, may_die=[2])

    try:
        expected = run(torchft.ProcessGroupGloo)
    except AssertionError as error:
        if "assert fut._fut" in str(error):
            pytest.skip("this torchft's DDP raises if an all-reduce fails, on Gloo too")
        raise
    first, second, third = run(ProcessGroupPlait)
    assert (second, third) == (first, job.DIED)
    torch.testing.assert_close(first, expected[0], atol=1e-5, rtol=0)
    length = 6 * 3 + 3 * (method == "ddp")  # DDP's bucket also has the bias.
    assert calls_in(tmp_path / "trace.json")[f"all_reduce(float32[{length}], sum)"] == STEPS


# As a user would.


def losses_of_one_process(steps):
    example = runpy.run_path(str(EXAMPLES / "torchft_replica.py"))
    model, losses = example["make_model"](), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in map(example["batch_of"], range(steps)):
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(batch), batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_the_example_survives_a_killed_replica_and_takes_it_back(shell, cluster):
    steps, inside = 300, replicas.isolated_host(cluster).prefix()
    shell.deadline = 200
    shell.env |= LOCAL_AND_QUIET | {
        "TORCHFT_LIGHTHOUSE": f"http://{LIGHTHOUSE}",
        "PLAIT_TRACE": str(shell.folder / "trace.json"),
    }

    def start(program, *arguments):
        with open(shell.folder / f"errors-{next(numbers)}.txt", "w") as errors:
            return shell.start(*arguments, program=[*inside, program], stderr=errors)

    def start_replica(name):
        return start(sys.executable, EXAMPLES / "torchft_replica.py", name, "--steps", steps)

    numbers = count()
    command = Path(sys.executable).with_name("torchft_lighthouse")
    lighthouse = start(command, "--bind", LIGHTHOUSE, "--min_replicas", 2)
    victim, *others = map(start_replica, range(3))
    read_until(victim.stdout, b"on 3 replicas", 3)
    victim.kill()
    seen = b""
    while b"on 2 replicas" not in seen.partition(b"on 3 replicas")[2]:
        seen += read_until(others[0].stdout, b"\n")
    returned = start_replica(0)

    outputs = [each.communicate(timeout=shell.deadline)[0] for each in (*others, returned)]
    assert [each.returncode for each in (*others, returned)] == [0, 0, 0]
    lighthouse.kill()
    shell.finish(lighthouse)

    outputs[0] = seen + outputs[0]
    expected = losses_of_one_process(steps)
    for output in outputs:
        assert output.endswith(b"on 3 replicas\n")
        losses = losses_in(output.decode())
        assert losses == pytest.approx({step: expected[step] for step in losses}, abs=1e-4)
    assert min(losses) > 3 and max(losses) == steps - 1
    calls = calls_in(shell.folder / "trace.json")
    # The killed replica was rank 0, and the end of its trace may have died with it.
    assert calls["all_reduce(float32[1024], sum)"] >= 2 * (steps - 5)
    assert sum(n for call, n in calls.items() if call.startswith("recv(uint8[4096]")) >= 2
