"""The function that `plait.jax.jit` returns. It keeps a compiled program for each kind of call."""

import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from types import MethodType
from typing import Any, overload

import jax

from plait.integrations.jax import _compat
from plait.integrations.jax.stages import Compiled, Lowered, Traced

_MAX_PROGRAMS = 4096

_within_plait = ContextVar("within_plait", default=False)


@overload
def jit(fun: Callable[..., Any], /, **options: Any) -> "Function": ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], "Function"]: ...
def jit(fun: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """As `jax.jit`, with the same options, but the program goes through Plait's graph passes.

    Collectives that join no two devices are removed, and those between processes run on Plait. It
    must be the outermost transformation: write `plait.jax.jit(jax.grad(f))`.
    """
    return functools.partial(jit, **options) if fun is None else Function(fun, options)


class Function:
    # A slot, so that a call reaches the dispatcher with no Python between.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Any

    def __init__(self, fun: Callable[..., Any], options: dict[str, Any]) -> None:
        # An iterator would be used up by the first of its readers.
        self._options: dict[str, Any] = {
            name: tuple(value) if name.endswith(("nums", "names")) and _is_many(value) else value
            for name, value in options.items()
        }
        self._plain: Any = jax.jit(fun, **self._options)  # It also checks the options.
        functools.update_wrapper(self, fun, updated=())
        self._fun = fun
        static: dict[str, Any] = {
            name: self._options.get(name) for name in ("static_argnums", "static_argnames")
        }
        self._positions, self._names = _static_arguments(fun, *static.values())
        # So that `fun` is traced no more often than under `jax.jit`.
        self._traced_once: Any = jax.jit(fun, inline=True, **static)
        self._programs: dict[Hashable, tuple[Any, Compiled]] = {}
        self._is_pmap = _compat.is_pmap(fun)
        self._global: dict[Callable[..., Any], Function] = {}
        self.__call__ = _compat.dispatcher(fun, self._positions, self._names, self._call)

    def _call(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """The results, and the shortcut by which the dispatcher makes such a call from now on."""
        if not _compat.outside_transformations() or _compat.is_jit_disabled():
            return self._leave_to_jax(args, kwargs), None
        if self._is_pmap and jax.process_count() > 1:
            function, call = self._across_processes(args, kwargs)
            return call.to_local(function(*call.arguments)), None
        given, named, static = args, kwargs, None
        if self._positions or self._names:
            given, named, static = self._split(args, kwargs)
        try:
            leaves, tree = jax.tree_util.tree_flatten((given, named))
            key = (tree, static, _compat.context(), *map(_kind_of, leaves))
            program = self._programs.get(key)
        except TypeError:
            self._plain.trace(*args, **kwargs)  # Its error names the argument.
            raise
        if program is None:
            if len(self._programs) >= _MAX_PROGRAMS:
                self._programs.pop(next(iter(self._programs)), None)
            traced = self.trace(*args, **kwargs)
            program = self._programs[key] = traced.jaxpr, traced.lower().compile()
        jaxpr, compiled = program
        try:
            results = compiled.run(*given, **named)
        except _compat.NotFinite as error:
            if compiled.calls_engine:  # One process cannot run it again alone.
                raise FloatingPointError(f"invalid value ({error.ty}) in {self._name()}") from None
            _compat.locate_not_finite(error, self._fun, args, kwargs)
        if compiled.calls_engine:
            return results, None
        return results, _compat.shortcut(jaxpr, compiled, leaves, results)

    def trace(self, /, *args: Any, **kwargs: Any) -> Traced:
        if self._is_pmap and jax.process_count() > 1:
            function, call = self._across_processes(args, kwargs)
            return function.trace(*call.arguments)

        # JAX caches modules and executables by function, and the passes change a module in place.
        # With a function of its own, this one shares neither.
        @functools.wraps(self._fun, updated=())
        def unshared(*args: Any, **kwargs: Any) -> Any:
            outer = _within_plait.set(True)
            try:
                return self._traced_once(*args, **kwargs)
            finally:
                _within_plait.reset(outer)

        traced = jax.jit(unshared, **self._options).trace(*args, **kwargs)
        if _compat.has_local_pmap(traced.jaxpr):
            warnings.warn(
                f"{self._name()} calls a pmap, whose collectives then join only the devices of "
                "this process, as under jax.jit. To join all processes, write "
                "plait.jax.jit(jax.pmap(f)) with grad inside f, or use shard_map",
                stacklevel=4,
            )
        return Traced(traced)

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_pmap:  # Its results are this process's rows, where a trace has all.
            return self._plain.eval_shape(*args, **kwargs)
        return self.trace(*args, **kwargs).out_info

    def clear_cache(self) -> None:
        _compat.clear_dispatcher(self.__call__)
        self._programs.clear()
        self._global.clear()
        self._traced_once.clear_cache()
        self._plain.clear_cache()

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<plait.jax.jit of {self._fun!r}>"

    def _name(self) -> str:
        return f"plait.jax.jit of {getattr(self, '__name__', 'a function')}"

    def _across_processes(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple["Function", _compat.GlobalCall]:
        """A traced `pmap` loses the other processes, so this compiles what it would call."""
        if others := sorted(name for name in self._options if not name.startswith("static_")):
            raise ValueError(
                f"{self._name()} cannot take {' or '.join(others)}: it is a pmap across "
                "processes, which has options of its own"
            )
        call = _compat.global_call(self._fun, args, kwargs)
        if call.function not in self._global:
            self._global[call.function] = Function(call.function, call.options)
        return self._global[call.function], call

    def _leave_to_jax(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _within_plait.get() and not _compat.is_jit_disabled():
            warnings.warn(
                f"{self._name()} is inside another transformation, so JAX compiles it "
                "without Plait. Put plait.jax.jit outermost, as in plait.jax.jit(jax.grad(f))",
                stacklevel=4,
            )
        return self._plain(*args, **kwargs)

    def _split(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any], Hashable]:
        """The arguments that a compiled program takes, and a key for the rest."""
        count = len(args)
        places = sorted({each % count for each in self._positions if -count <= each < count})
        static = [(place, args[place]) for place in places]
        names = [(name, kwargs[name]) for name in self._names if name in kwargs]
        return (
            tuple(each for place, each in enumerate(args) if place not in places),
            {name: each for name, each in kwargs.items() if name not in self._names},
            tuple((where, type(value), value) for where, value in (*static, *names)),
        )


def _kind_of(leaf: Any) -> Hashable:
    """JAX moves an array that is not committed, so where that lies makes no difference."""
    is_placed = getattr(leaf, "committed", None)
    if is_placed is None:
        is_placed = hasattr(leaf, "sharding")
    return jax.typeof(leaf), (leaf.sharding, _compat.layout_of(leaf)) if is_placed else None


def _is_many(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _static_arguments(
    fun: Callable[..., Any], positions: Any, names: Any
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """As in `jax.jit`, the signature supplies whichever of the two is not given."""
    numbers, words = (
        () if each is None else each if _is_many(each) else (each,) for each in (positions, names)
    )
    if (positions is None) == (names is None):
        return numbers, words
    try:
        parameters = inspect.signature(fun).parameters.values()
    except (TypeError, ValueError):
        return numbers, words
    either = {
        at: each.name
        for at, each in enumerate(parameters)
        if each.kind is each.POSITIONAL_OR_KEYWORD
    }
    if names is None:
        return numbers, tuple(name for at, name in either.items() if at in numbers)
    return tuple(at for at, name in either.items() if name in words), words
