"""What holds on every PyTorch, even one that is too old for the backend."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed._functional_collectives as functional

import plait
from plait.integrations.torch import _compat
from tests.support import job

BACKEND = "torch.distributed.distributed_c10d.Backend"


def test_installing_plait_adds_a_name_and_changes_nothing_else(python):
    def census(autoload, *arguments):
        env = {"TORCH_DEVICE_BACKEND_AUTOLOAD": autoload, "PLAIT_REPLACE_GLOO": "0"}
        done = python("-m", "tests.frameworks.pytorch.torch_census", *arguments, env=env)
        return json.loads(done.stdout.splitlines()[-1])

    without, installed = census("0"), census("1", "--use-plait")
    assert not without["loaded"]
    assert "plait.integrations.torch.groups" not in installed["loaded"]
    assert "gloo" in without["behaviour"]["cpu:gloo"]
    assert installed["behaviour"] == without["behaviour"]
    assert installed["behaviour after use"] == without["behaviour"]

    state = installed["state"]
    del state[f"{BACKEND}.PLAIT"]
    state[f"{BACKEND}.backend_list"].remove("plait")
    del state[f"{BACKEND}.backend_capability"]["plait"]
    del state[f"{BACKEND}.backend_type_map"]["plait"]
    if _compat.version() >= (2, 14):
        del state[f"{BACKEND}._plugins"]["PLAIT"]
    names = state.keys() | without["state"].keys()
    assert not {name for name in names if state.get(name) != without["state"].get(name)}


TOO_OLD = """
import os, pytest, torch, torch.distributed as dist
from plait.integrations.torch import _compat, register

_compat.MIN_FOR_BACKEND = max(_compat.MIN_FOR_BACKEND, {newer})
_compat.MIN_FOR_COMPILE = max(_compat.MIN_FOR_COMPILE, {newer})

def refused(what):
    return pytest.raises(ImportError, match=what + r".* needs PyTorch 2.\\d+ or later, and this is")

def start(backend):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

with refused('The "plait" backend'):
    start("plait")
with refused('The "plait" backend'):
    import plait.integrations.torchcomms.registration
with refused("torch.compile"):
    import plait.integrations.torch.compiling
start("gloo")
dist.barrier()
os.environ["PLAIT_REPLACE_GLOO"] = "1"
register()
with refused('(PLAIT_REPLACE_GLOO|The "plait" backend)'):
    dist.new_group(backend="gloo")
"""


def test_an_old_pytorch_is_refused_only_when_plait_is_asked_for(python):
    """The floors are raised, to make this one old."""
    major, minor = _compat.version()
    python("-c", TOO_OLD.format(newer=(major, minor + 1)))


@pytest.mark.skipif(_compat.version() >= _compat.MIN_FOR_COMPILE, reason="it is new enough")
def test_compiling_names_the_version_that_it_needs():
    assert "inductor" in torch.compiler.list_backends()
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.13 or later"):
        torch.compile(torch.sin, backend="plait")


def test_the_graph_pass_names_the_version_that_it_needs():
    graph, old = torch.fx.symbolic_trace(torch.nn.Identity()), type(torch.__version__)("2.12.1+cpu")
    with (
        mock.patch.object(torch, "__version__", old),
        pytest.raises(ImportError, match=r"2\.13 or"),
    ):
        plait.optimize(graph)


def test_the_private_names_exist():
    for path in _compat._NAMES.values():
        _compat.find(path)
    with pytest.raises(ImportError, match=r"needs torch\._C\.absent, which PyTorch 2.* lacks"):
        _compat.find("torch._C:absent")


class Wrapper(torch.Tensor):
    def __new__(cls, offset):
        return cls._make_wrapper_subclass(cls, (2,), strides=(1,), storage_offset=offset)

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def unusual_tensors(comm):
    """The engine reads a tensor in one way from PyTorch 2.10, and in another before."""
    whole = torch.arange(12.0).reshape(3, 4)
    comm.all_reduce((x := whole.clone())[1:, 2])
    whole[1:, 2] *= 2
    assert torch.equal(x, whole)

    comm.all_reduce(functional.AsyncCollectiveTensor(x := torch.ones(3)))
    assert x.tolist() == [2] * 3
    assert comm.all_reduce(torch.ones(2, requires_grad=True) * 2).tolist() == [4, 4]
    with torch.inference_mode():
        assert comm.all_reduce(torch.ones(2)).tolist() == [2, 2]

    for bad in (
        torch.eye(2).to_sparse(),
        Wrapper(0),
        Wrapper(4),
        torch._efficientzerotensor(8)[4:],
    ):
        with pytest.raises(TypeError, match=r"not a dense array|no memory of its own"):
            comm.all_reduce(bad)
    with pytest.raises(TypeError, match=r"not a dense array|no memory of its own"):
        torch.vmap(comm.all_reduce)(torch.ones(2, 2))


def test_the_communicator_takes_or_refuses_unusual_tensors():
    job.run(2, unusual_tensors, preload=("torch",))
