"""Torchcomms imports this, through an entry point, when it is first asked for "plait"."""

from importlib import import_module

from plait.integrations.torch.names import NAME
from plait.integrations.torchcomms.adapter import Adapter

_torchcomms = import_module("torchcomms")

_torchcomms.register_backend(NAME, type("Backend", (Adapter, _torchcomms.TorchCommBackend), {}))
