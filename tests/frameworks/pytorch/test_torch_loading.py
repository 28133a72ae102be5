"""What installing Plait does to `import torch`."""

import pytest
import torch
import torch.distributed as dist

from plait.integrations.torch import register
from tests.frameworks.pytorch import ranks, spellings


def test_import_of_torch_registers_the_backend_and_loads_no_more(python):
    source = """
import sys, torch
assert "plait" in torch.distributed.Backend.backend_list
assert torch.distributed.get_default_backend_for_device("cpu") == "gloo"
assert torch.distributed.get_default_backend_for_device("cuda") == "nccl"
print(*sorted(name for name in sys.modules if name.startswith("plait")))
"""
    loaded = python("-c", source).stdout.decode().split()
    backend = [f".integrations.torch{name}" for name in ("", "._compat", ".names")]
    light = ["", "._util", "._util.text", ".errors", ".integrations", *backend]
    assert loaded == [f"plait{name}" for name in light]


def test_the_backend_may_be_imported_before_torch(python):
    source = """
import plait.integrations.torch.collectives, torch
assert "plait" in torch.distributed.Backend.backend_list
"""
    python("-c", source)


def test_a_failure_to_register_is_reported_and_not_raised(python):
    source = """
import warnings, torch
from plait.integrations.torch import register
warnings.simplefilter("error")
del torch.distributed.Backend.register_backend
register()
"""
    done = python("-c", source, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    assert b"PyTorch refused the 'plait' backend" in done.stderr


def requests(rank, first):
    dist.init_process_group(first)
    groups = [dist.group.WORLD, *(dist.new_group(backend=b) for b in (None, "gloo", "cpu:gloo"))]
    for group in groups:
        dist.all_reduce(x := torch.ones(1), group=group)
        assert x.item() == 2
    dist.monitored_barrier(groups[2])
    return [group.name() for group in groups]


def registered_again(rank, first):
    """A forked rank has imported PyTorch before it got the setting."""
    register()
    return requests(rank, first)


def test_the_setting_is_read_when_torch_is_imported(shell):
    script = shell.script(f"from {__name__} import requests; print(*requests(rank, 'gloo'))")
    done = shell.run("run", "-n", 2, script, env={"PLAIT_REPLACE_GLOO": "1"})
    assert done.stdout.decode().count(" ".join(["plait"] * 4)) == 2, done.stderr.decode()
    (line,) = done.stderr.decode().splitlines()
    assert "PLAIT_REPLACE_GLOO" in line


@pytest.mark.parametrize(
    ("setting", "first", "served_by"),
    [("1", None, "plait"), ("0", "cpu:gloo", "gloo")],
)
def test_requests_for_gloo(tmp_path, setting, first, served_by):
    env = {"PLAIT_REPLACE_GLOO": setting}
    assert ranks.run(tmp_path, 2, registered_again, first, env=env) == [[served_by] * 4] * 2


def test_a_program_that_sets_the_variable_late_registers_again(python):
    source = """
import os, torch.distributed as dist
from plait.integrations.torch import register
from tests.frameworks.pytorch import spellings
os.environ["PLAIT_REPLACE_GLOO"] = "1"
dist.init_process_group("plait", store=dist.HashStore(), rank=0, world_size=1)
assert dist.new_group(backend="gloo").name() == "gloo"
register()
assert (group := dist.new_group(backend="gloo")).name() == "plait"
assert dist.get_backend(group) == ("gloo" if spellings.HAS_BACKEND else "plait")
"""
    python("-c", source)


@pytest.mark.skipif(spellings.HAS_BACKEND, reason="it is new enough")
def test_a_mixed_string_is_refused_when_it_is_the_first_to_name_plait(python):
    source = """
import os, pytest, torch.distributed as dist

for asked in ("cpu:plait,cuda:nccl", "cpu:gloo,cuda:plait", "CUDA:gloo,CPU:Plait", "xpu:plait"):
    if os.fork() == 0:
        place = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        with pytest.raises(ValueError, match=f'(cannot share a group|and not).*"{asked.lower()}"'):
            dist.init_process_group(asked, **place)
        dist.init_process_group("cpu:plait", **place)
        os._exit(0)
    assert os.wait()[1] == 0
"""
    python("-c", source)


def test_a_bad_value_of_the_setting_is_an_error(tmp_path):
    with pytest.raises(AssertionError, match="PLAIT_REPLACE_GLOO is 'ja', but must be 0 or 1"):
        ranks.run(tmp_path, 1, registered_again, "gloo", env={"PLAIT_REPLACE_GLOO": "ja"})
