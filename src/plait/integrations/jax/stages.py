"""JAX's stages from a trace to an executable, with the passes after lowering."""

from collections.abc import Callable, Sequence
from typing import Any

from plait.graph.findings import Optimized
from plait.graph.stablehlo.custom_calls import Call, call_engine
from plait.graph.stablehlo.flattening import flatten
from plait.graph.stablehlo.passes import run_passes
from plait.integrations.jax import _compat


class _Stage:
    """Has all that JAX's own stage has."""

    def __init__(self, stage: Any) -> None:
        self._stage = stage

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stage"), name)


class Traced(_Stage):
    def __init__(self, stage: Any) -> None:
        super().__init__(stage)
        self._lowered: list[Lowered] = []

    def lower(self, **options: Any) -> "Lowered":
        lowered = self._stage.lower(**options)
        module = lowered.compiler_ir("stablehlo")
        # JAX gives the same module again for the same options, and it must be changed only once.
        for earlier in self._lowered:
            if earlier.compiler_ir("stablehlo") is module:
                return earlier
        self._lowered.append(Lowered(lowered, _compat.is_for_export(options)))
        return self._lowered[-1]


class Lowered(_Stage):
    """`findings` and `report` say what became of each collective."""

    def __init__(self, stage: Any, is_for_export: bool) -> None:
        super().__init__(stage)
        module = stage.compiler_ir("stablehlo").operation
        devices = [] if is_for_export else _compat.devices_of(stage)
        processes = [device.process_index for device in devices]
        if len(devices) > 1:
            flatten(module)
        sites = run_passes(module, unshards=is_for_export)
        self._calls: list[Call] = []
        if len(set(processes)) > 1 and devices[0].platform == "cpu":
            self._calls = call_engine(module, sites, processes)
        self._processes = processes
        self.findings = tuple(site.finding() for site in sites)
        self.report = Optimized(None, self.findings).report

    def compile(self, *args: Any, **options: Any) -> "Compiled":
        return Compiled(lambda: self._stage.compile(*args, **options), self._calls, self._processes)


class Compiled(_Stage):
    def __init__(
        self, compile: Callable[[], Any], calls: Sequence[Call], processes: Sequence[int]
    ) -> None:
        self.run: Callable[..., Any]
        self.calls_engine = bool(calls)
        if not calls:
            super().__init__(compile())
            self.run = self._stage
            return
        from plait.runtime.engine import require_engine

        require_engine()
        from plait.integrations.jax.execution import Execution

        super().__init__(compile())
        self.run = Execution(self._stage, calls, processes)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)
