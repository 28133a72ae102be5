"""Reports the collectives that Dynamo leaves out of its graphs, where the pass cannot reach them.

Dynamo tells a backend nothing of a function that yields no graph, but it logs every graph break.
"""

import inspect
import logging
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, TypeGuard

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from plait.graph.findings import Finding
from plait.graph.fx import _compat, sources
from plait.graph.fx._compat import FUNCTIONAL_MODULE, GraphBreak, Place
from plait.graph.fx.groups import live_sizes, size_of

log = logging.getLogger("plait.graph")

# A level that nobody else would choose, which tells that the program did not ask for the records.
_LISTENING = logging.DEBUG - 1

_CLASSIC, _AUTOGRAD = "torch.distributed.distributed_c10d", "torch.distributed.nn.functional"
_PREFIXES = {_CLASSIC: "dist", _AUTOGRAD: "dist.nn.functional", FUNCTIONAL_MODULE: "functional"}
# It wraps PyTorch's deprecated functions, and Dynamo compiles a wrapper that is called eagerly.
_DEPRECATION = "typing_extensions"

_FUNCTIONAL_FORMS = {
    "all_reduce": "all_reduce",
    "all_reduce_coalesced": "all_reduce_coalesced",
    "broadcast": "broadcast",
    "all_gather": "all_gather_single",
    "all_gather_base": "all_gather_single",
    "all_gather_into_tensor": "all_gather_single",
    "all_gather_single": "all_gather_single",
    "all_gather_coalesced": "all_gather_single_coalesced",
    "reduce_scatter": "reduce_scatter_single",
    "reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_single": "reduce_scatter_single",
    "reduce_scatter_tensor": "reduce_scatter_single",
    "all_to_all": "all_to_all_single",
    "all_to_all_single": "all_to_all_single",
}
_IDLE = {"barrier", "monitored_barrier", "reduce", "broadcast_object_list"}
_COPYING = {
    *("gather", "gather_single", "gather_into_tensor", "scatter"),
    *("all_gather_object", "gather_object", "scatter_object_list"),
}
_MESSAGES = {
    *("send", "recv", "isend", "irecv", "batch_isend_irecv"),
    *("send_object_list", "recv_object_list"),
}
_NAMES = {*_FUNCTIONAL_FORMS, *_IDLE, *_COPYING, *_MESSAGES}
_FUNCTIONAL_STEMS = ("all_", "broadcast", "reduce_scatter", "permute_tensor")


class BreakReporter(logging.Filter):
    """Sees the graph breaks of every backend, and reports those of `backend`, once for a place."""

    def __init__(self, backend: str) -> None:
        super().__init__()
        self._backend = backend
        self._source = logging.getLogger(_compat.GRAPH_BREAK_LOGGER)
        self._own_level = logging.NOTSET
        self._reported: set[tuple[str, str]] = set()

    def listen(self) -> None:
        self._source.addFilter(self)
        if self._source.level not in (_LISTENING, logging.DEBUG):
            self._own_level = self._source.level
            self._source.setLevel(_LISTENING)

    def filter(self, record: logging.LogRecord) -> bool:
        """Lets through just the records that the logger would have made without `listen`."""
        try:
            self._report()
        except Exception:  # A report is no reason to fail a compilation.
            log.warning("Plait could not look for collectives at a graph break", exc_info=True)
        if self._source.level != _LISTENING:
            return True
        parent = self._source.parent or logging.root
        return record.levelno >= (self._own_level or parent.getEffectiveLevel())

    def _report(self) -> None:
        if 1 in live_sizes().values() and (stop := _compat.graph_break_being_logged(self._backend)):
            for finding in (*_at_break(stop), *_in_eager_rest(stop)):
                if (key := (finding.where, finding.collective)) not in self._reported:
                    self._reported.add(key)
                    log.warning("%s", finding)


def _at_break(stop: GraphBreak) -> Iterator[Finding]:
    call = next((each for each in stop.calls if _is_collective(each.function)), None)
    if call is None or call.callers[-1].module == _DEPRECATION:  # Its caller has been reported.
        return
    given = _bind(call.function, call.arguments, call.keywords, _compat.real_value)
    place = next(filter(_is_users, (*call.callers, *_running())), None)
    if place and _is_lone(given.get("group")):
        reason = _untraceable(call.function, given) or "Dynamo could not trace this call"
        yield _finding(call.function, place.file, place.line, reason)


def _in_eager_rest(stop: GraphBreak) -> Iterator[Finding]:
    """Dynamo looks no further in a function that it gives up, so these come from the source."""
    if stop.eager_from is None or not _is_users(stop.place):
        return
    file, line = stop.place.file, stop.place.line
    for call in sources.certain_calls(stop.function, file, line, stop.names):
        if call.line < stop.eager_from or not _is_collective(call.function):
            continue
        given = _bind(call.function, call.arguments, call.keywords, lambda value: value)
        reason = _untraceable(call.function, given)
        if not reason and not _is_compiled_alone(call.function):
            reason = (
                f"Dynamo cannot resume after the graph break at line {line}, so it runs eagerly; "
                "avoid that break, or move the call into a function of its own"
            )
        if reason and _is_lone(given.get("group")):
            yield _finding(call.function, file, call.line, reason)


def _is_collective(function: object) -> TypeGuard[FunctionType]:
    if not isinstance(function, FunctionType):
        return False
    if function.__module__ == FUNCTIONAL_MODULE:
        return function.__name__.startswith(_FUNCTIONAL_STEMS)
    return function.__module__ in _PREFIXES and function.__name__.lstrip("_") in _NAMES


def _is_compiled_alone(function: FunctionType) -> bool:
    def deprecates(layer: Any) -> bool:
        return bool(layer.__globals__["__name__"] == _DEPRECATION)

    return deprecates(inspect.unwrap(function, stop=deprecates))


def _bind(
    function: Any,
    arguments: Sequence[object],
    keywords: Mapping[str, object],
    value: Callable[[object], object],
) -> dict[str, object]:
    """The arguments that a report depends on. A call that does not fit will raise by itself."""
    try:
        given = inspect.signature(function).bind_partial(*arguments, **keywords).arguments
    except TypeError:
        return {}
    return {name: value(given[name]) for name in ("group", "async_op") if name in given}


def _is_lone(group: object) -> bool:
    """A group that is not known has one rank if the whole job has."""
    if isinstance(group, dist.ProcessGroup | DeviceMesh):
        return group.size() == 1
    if isinstance(group, str):
        return size_of(group) == 1
    return dist.get_world_size() == 1


def _untraceable(function: Any, given: Mapping[str, object]) -> str | None:
    """Why Dynamo never takes such a call into a graph, and what to write instead."""
    module, name = function.__module__, function.__name__.lstrip("_")
    if module == FUNCTIONAL_MODULE:
        return None
    if _compat.is_made_functional(function) and name not in _MESSAGES:
        if given.get("async_op") is not True:
            return None
        return "Dynamo does not trace async_op=True; leave out async_op and the wait"
    reason = "Dynamo does not trace it"
    if name in _FUNCTIONAL_FORMS:
        return f"{reason}; use {FUNCTIONAL_MODULE}.{_FUNCTIONAL_FORMS[name]}"
    if name in _IDLE:
        return f"{reason}; call it only if dist.get_world_size(group) > 1"
    if name in _COPYING:
        return f"{reason}; copy its input instead if dist.get_world_size(group) == 1"
    return reason


def _finding(function: Any, file: str, line: int, reason: str) -> Finding:
    name = f"{_PREFIXES[function.__module__]}.{function.__name__}"
    return Finding(name, f"{file}:{line}", "kept", f"its group has one rank, but {reason}")


def _is_users(place: Place) -> bool:
    return place.module.partition(".")[0] not in ("torch", _DEPRECATION)


def _running() -> list[Place]:
    """The callers of the compiled function, which matter where that is one of PyTorch's."""
    places = [
        Place(frame.f_globals.get("__name__", ""), frame.f_code.co_filename, line)
        for frame, line in traceback.walk_stack(inspect.currentframe())
    ]
    compiler = [i for i, each in enumerate(places) if each.module == _compat.COMPILER_MODULE]
    return places[compiler[-1] :]
