"""`torch.compile(backend="plait")`: Inductor, without the collectives of groups of one rank."""

# The version is checked before the imports that an older PyTorch would fail.
# ruff: noqa: E402

from plait.integrations.torch import _compat

_compat.require(_compat.MIN_FOR_COMPILE, 'torch.compile(backend="plait")')

import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard, TracingContext
from torch._inductor import config
from torch._inductor.custom_graph_pass import get_custom_graph_passes
from torch.fx import GraphModule

from plait.graph.fx.groups import live_sizes, stays_group_of_one
from plait.graph.fx.inductor import JointPass

_HOOK = "joint_custom_pre_pass"


class _Backend:
    __name__ = "plait"

    def __call__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        inductor = _compat.InductorBackend(mode, options, None)
        removal = JointPass(live_sizes())
        if reason := _fallback_reason(inductor.config):
            if removal.lone:
                warnings.warn(f"Plait removes no collectives here: {reason}", stacklevel=2)
            return inductor(graph, inputs)
        # Every group of one is guarded: autograd and tensor subclasses add collectives that this
        # graph does not show, and on a hit in the cache the pass does not run to name them.
        for name in removal.lone:
            install_guard(Guard(GlobalStateSource(), partial(_group_of_one, name=name)))
        theirs = get_custom_graph_passes(inductor.config.get(_HOOK, getattr(config, _HOOK)))
        return inductor(graph, inputs, config_patches={_HOOK: [*theirs, removal]})

    def reset(self) -> None:
        """Called by `torch.compiler.reset`, which must free CUDA graphs as it does for Inductor."""
        if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
            trees.reset_cudagraph_trees()


def _fallback_reason(options: dict[str, Any]) -> str | None:
    context = TracingContext.try_get()
    # `aot_compile` calls a backend under a new context, whose guards nobody reads.
    if (
        not context
        or context.guards_context.skip_install
        or not context.guards_context.dynamo_guards
    ):
        return (
            "the graph is compiled without guards, so nothing would notice a group that has grown"
        )
    if not options.get("use_joint_graph_passes", config.use_joint_graph_passes):
        return "Inductor's use_joint_graph_passes is off"
    return None


def _group_of_one(builder: GuardBuilder, guard: Guard, name: str) -> None:
    builder.guard_manager.root.add_lambda_guard(
        stays_group_of_one(name), [f"process group {name!r} has one rank"], guard.user_stack
    )


backend = _Backend()
