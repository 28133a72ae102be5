"""The Torchcomms back end named "plait"."""

from plait.runtime.engine import require_engine

require_engine()
