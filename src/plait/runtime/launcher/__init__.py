"""Start the ranks of a job on this host: what `plait run` does.

The caller's process relays output and signals (`job`, `output`). The ranks are children of a small
process in between (`supervisor`), which decides when they end and outlives the caller to see to it.
"""

from plait.runtime.launcher.job import Failure, Outcome, launch
from plait.runtime.pinning import Binding

__all__ = ["Binding", "Failure", "Outcome", "launch"]
