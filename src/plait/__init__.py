"""Plait: a compiler and runtime for collective communication."""

import atexit
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from plait.errors import (
    MismatchError,
    PeerLostError,
    PlaitError,
    RoutingError,
    StallError,
    VerificationError,
)

if TYPE_CHECKING:
    from plait import algorithms, gpu, topology
    from plait.compiler import Verdict, compile, stages, verify
    from plait.formats import load_topology, to_toml
    from plait.graph import Optimized, optimize
    from plait.language import (
        INPUT,
        OUTPUT,
        SCRATCH,
        Algorithm,
        AllGather,
        AllReduce,
        AllToAll,
        Broadcast,
        Chunk,
        Collective,
        Gather,
        Program,
        Reduce,
        ReduceScatter,
        Scatter,
        Schedule,
        algorithm,
    )
    from plait.msccl.xml import Report, check, load, to_xml
    from plait.planner import explain
    from plait.runtime.communicator import Communicator, Work
    from plait.runtime.envelopes import Envelope
    from plait.runtime.monitor.status import status
    from plait.runtime.startup import init
    from plait.runtime.waiting import wait_all, wait_any
    from plait.simulator import Simulation, simulate
    from plait.synthesis import Infeasible, OutOfTime, frontier, synthesize
    from plait.visualize import show

__all__ = [
    "INPUT",
    "OUTPUT",
    "SCRATCH",
    "Algorithm",
    "AllGather",
    "AllReduce",
    "AllToAll",
    "Broadcast",
    "Chunk",
    "Collective",
    "Communicator",
    "Envelope",
    "Gather",
    "Infeasible",
    "MismatchError",
    "Optimized",
    "OutOfTime",
    "PeerLostError",
    "PlaitError",
    "Program",
    "Reduce",
    "ReduceScatter",
    "Report",
    "RoutingError",
    "Scatter",
    "Schedule",
    "Simulation",
    "StallError",
    "Verdict",
    "VerificationError",
    "Work",
    "algorithm",
    "algorithms",
    "check",
    "compile",
    "explain",
    "frontier",
    "gpu",
    "init",
    "load",
    "load_topology",
    "optimize",
    "show",
    "simulate",
    "stages",
    "status",
    "synthesize",
    "to_toml",
    "to_xml",
    "topology",
    "verify",
    "wait_all",
    "wait_any",
]

# Names load on first use: every `import torch` imports this package for its backend, and the
# compiler must work without the engine. Those not listed here are the language's.
_HOMES = {
    "Verdict": "compiler",
    "compile": "compiler",
    "stages": "compiler",
    "verify": "compiler",
    "Report": "msccl.xml",
    "check": "msccl.xml",
    "load": "msccl.xml",
    "load_topology": "formats",
    "to_toml": "formats",
    "to_xml": "msccl.xml",
    "Optimized": "graph",
    "optimize": "graph",
    "explain": "planner",
    "show": "visualize",
    "Simulation": "simulator",
    "simulate": "simulator",
    "Infeasible": "synthesis",
    "OutOfTime": "synthesis",
    "frontier": "synthesis",
    "synthesize": "synthesis",
    "Communicator": "runtime.communicator",
    "Work": "runtime.communicator",
    "Envelope": "runtime.envelopes",
    "wait_all": "runtime.waiting",
    "wait_any": "runtime.waiting",
    "init": "runtime.startup",
    "status": "runtime.monitor.status",
}


# Registered this early, it runs after the program's own handlers, which may communicate even after
# a crash.
@atexit.register
def _begin_exit() -> None:
    if lifetime := sys.modules.get("plait.runtime.lifetime"):
        lifetime.begin_exit()


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("algorithms", "gpu", "jax", "msccl", "topology", "torch"):
            return import_module(f"plait.{name}")
        if name == "__version__":
            return import_module("importlib.metadata").version("plait")
        if name not in __all__:
            raise AttributeError(f"module 'plait' has no attribute {name!r}")
        home = _HOMES.get(name, "language")
        if home.startswith("runtime."):
            from plait.runtime.engine import has_engine, stand_in

            if not has_engine():
                return globals().setdefault(name, stand_in(name))
        with import_module("plait._util.garbage").no_collection():
            globals()[name] = getattr(import_module(f"plait.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return list(__all__)
