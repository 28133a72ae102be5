"""Runs a compiled program whose collectives are calls of the engine.

A call returns only when its program has ended. So programs cannot overtake each other, and a
failure is raised where it happened, as the communicator's own error.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from plait._util.dtypes import numpy_dtype
from plait.errors import PlaitError
from plait.graph.stablehlo.custom_calls import TARGET, Call
from plait.integrations.jax import _compat
from plait.integrations.jax.communicators import communicator_of
from plait.runtime import adapters
from plait.runtime.communicator import Communicator

# One of these stands in every collective of XLA's own, in the text of an executable.
_COLLECTIVE_MARKS = ("replica_groups=", "source_target_pairs=")

_running = threading.Lock()

jax.ffi.register_ffi_target(TARGET, adapters.xla_handler(), platform="cpu")


class Execution:
    def __init__(self, compiled: Any, calls: Sequence[Call], processes: Sequence[int]) -> None:
        self._compiled = compiled
        self._calls = calls if jax.process_index() in processes else ()
        self._communicators: list[Communicator] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not _running.acquire(blocking=False):
            raise PlaitError(
                "a function of plait.jax.jit was called while another is running collectives, so "
                "processes could pair the two differently. Call them from one thread"
            )
        try:
            if self._communicators is None:
                self._communicators = self._connect()
            return self._run(self._communicators, args, kwargs)
        finally:
            _running.release()

    def _connect(self) -> list[Communicator]:
        """Not when compiling, which one process may do alone. All take the calls in one order."""
        text = self._compiled.as_text()
        gives_way = not text or any(mark in text for mark in _COLLECTIVE_MARKS)
        return list(dict.fromkeys(_serve(call, gives_way) for call in self._calls))

    def _run(self, communicators: list[Communicator], args: Any, kwargs: Any) -> Any:
        try:
            results = self._compiled(*args, **kwargs)
            # A gradient with respect to integers is no array of JAX's.
            arrays = [each for each in jax.tree.leaves(results) if isinstance(each, jax.Array)]
            arrays = arrays or _compat.contents_of_refs(self._compiled, (args, kwargs))
            for array in arrays:
                array.block_until_ready()
            if not arrays:
                jax.effects_barrier()  # type: ignore[no-untyped-call]
        except BaseException as error:
            raise _settle(communicators, error) from error.__cause__
        return results


def _settle(communicators: list[Communicator], error: BaseException) -> BaseException:
    """See that no peer is left waiting for the calls that were not made, and choose the error."""
    cause = None if isinstance(error, Exception) else error
    for comm in communicators:
        cause = cause or adapters.take_interruption(comm)
    for comm in communicators:
        try:
            adapters.raise_if_failed(comm)
        except PlaitError as failure:
            cause = cause or failure
    for comm in communicators:
        with suppress(PlaitError):
            if cause is None:
                # Ranks that all fail alike stay in step, and one that fails alone is named.
                adapters.refuse(comm, "a JAX program")
            else:
                why = f"{type(cause).__name__}: {cause}".partition("\n")[0].removesuffix(": ")
                adapters.abort(comm, f"its JAX program ended in {why}")
    return cause or error


def _serve(call: Call, gives_way: bool) -> Communicator:
    own, dtype = jax.process_index(), numpy_dtype(call.dtype)
    # Stand-ins, whose pages are never touched.
    x, out = np.empty(call.operand_shape, dtype), np.empty(call.result_shape, dtype)
    if call.collective == "collective_permute":
        members = _connected(own, call.rows)
        comm = communicator_of(members)
        sent = [len(x) * ((own, peer) in call.rows) for peer in members]
        received = [len(x) * ((peer, own) in call.rows) for peer in members]
        prepared = adapters.prepare["all_to_all"](
            comm,
            x[: sum(sent)],
            out=out[: sum(received)],
            send_counts=sent,
            recv_counts=received,
            precision="exact",
            _alias=call.collective,
        )
    else:
        comm = communicator_of(next(row for row in call.rows if own in row))
        options = {"op": call.operator} if call.operator else {}
        prepared = adapters.prepare[call.collective](comm, x, out=out, **options)
    adapters.serve_xla(call.number, prepared, out.nbytes, gives_way)
    return comm


def _connected(own: int, pairs: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """The processes that a chain of pairs leads to, in either direction."""
    members = {own}
    while (
        more := {each for pair in pairs if not members.isdisjoint(pair) for each in pair} - members
    ):
        members |= more
    return tuple(sorted(members))
