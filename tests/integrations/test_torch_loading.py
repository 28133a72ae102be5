"""What installing Plait does to `import torch`."""

import pytest

pytest.importorskip("torch")


def test_import_of_torch_registers_the_back_end_and_loads_no_more(python):
    source = """
import sys, torch
assert "plait" in torch.distributed.Backend.backend_list
assert torch.distributed.get_default_backend_for_device("cpu") == "gloo"
print(*sorted(name for name in sys.modules if name.startswith("plait")))
"""
    loaded = python("-c", source).stdout.decode().split()
    assert loaded == ["plait", "plait.errors", "plait.integrations", "plait.integrations.torch"]


def test_the_back_end_may_be_imported_before_torch(python):
    source = """
import plait.integrations.torch.group, torch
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
    assert b"PyTorch refused the 'plait' back end" in python("-c", source).stderr
