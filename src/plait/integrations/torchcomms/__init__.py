"""The Torchcomms backend named "plait"."""

from plait.integrations.torch import _compat
from plait.integrations.torch.names import NAME
from plait.runtime.engine import require_engine

_compat.require(_compat.MIN_FOR_BACKEND, f'The "{NAME}" backend')
require_engine()
