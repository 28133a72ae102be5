"""`torch.compile(backend="plait")`: Inductor, without the collectives of groups of one rank."""

# The version is checked before the imports that an older PyTorch would fail.
# ruff: noqa: E402

from plait.integrations.torch import _compat

_compat.require(_compat.MIN_FOR_COMPILE, 'torch.compile(backend="plait")')

import warnings
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from plait.graph.fx import _compat as fx_compat
from plait.graph.fx.breaks import BreakReporter
from plait.graph.fx.groups import live_sizes, stays_group_of_one
from plait.graph.fx.inductor import JointPass

_HOOK = "joint_custom_pre_pass"


class _Backend:
    __name__ = "plait"

    def __init__(self) -> None:
        # From the start, since a function that only communicates never reaches a backend.
        self._breaks = BreakReporter(self.__name__)
        self._breaks.listen()

    def __call__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        self._breaks.listen()  # PyTorch's `set_logs` resets every logger's level.
        inductor = fx_compat.InductorBackend(mode, options, None)
        removal = JointPass(live_sizes())
        if reason := _fallback_reason(inductor.config):
            if removal.lone:
                warnings.warn(f"Plait removes no collectives here: {reason}", stacklevel=2)
            return inductor(graph, inputs)
        # Every group of one is guarded: autograd and tensor subclasses add collectives that this
        # graph does not show, and on a hit in the cache the pass does not run to name them.
        for name in removal.lone:
            fx_compat.guard(stays_group_of_one(name), f"process group {name!r} has one rank")
        theirs = fx_compat.graph_passes(inductor.config, _HOOK)
        return inductor(graph, inputs, config_patches={_HOOK: [*theirs, removal]})

    def reset(self) -> None:
        """Called by `torch.compiler.reset`, which must free CUDA graphs as it does for Inductor."""
        fx_compat.free_cuda_graphs()


def _fallback_reason(options: dict[str, Any]) -> str | None:
    if not fx_compat.keeps_guards():
        return (
            "the graph is compiled without guards, so nothing would notice a group that has grown"
        )
    if not fx_compat.inductor_setting(options, "use_joint_graph_passes"):
        return "Inductor's use_joint_graph_passes is off"
    return None


backend = _Backend()
