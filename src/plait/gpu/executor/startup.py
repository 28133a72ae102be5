"""A communicator's first call on a GPU: map the peers' memory, and load and try the kernels.

Every rank takes the same steps, and learns of any rank's trouble before the next.
"""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch

from plait._native import Communicator, watch_kernels
from plait.compiler.plan import Precision, Protocol
from plait.errors import name_ranks
from plait.gpu import layout
from plait.gpu.device import Device
from plait.gpu.executor.kernels import Kernels, stamp_of
from plait.gpu.executor.services import Services
from plait.gpu.executor.streams import await_events
from plait.gpu.limits import LIMITS
from plait.gpu.variants import USUAL_TYPES, Arithmetic, Lengths, find_arithmetic, variants_for
from plait.planner.choice import ranked_candidates
from plait.planner.spec import Constraints
from plait.planner.targets.gpu import Gpu, Unsuitable
from plait.topology import Link, Topology

_LABEL = "the first call on a GPU"
_SELF_TEST_SECONDS = 20.0


def known_fallback_reason(services: Services, ranks: int) -> str | None:
    """What rules kernels out before any rank has tried. It is empty if PLAIT_GPU does."""
    if services.settings.gpu == "host":
        return ""
    if not services.is_on_one_host:
        return "its ranks do not all share one host's memory"
    if ranks > layout.MAX_RANKS:
        return f"kernels serve up to {layout.MAX_RANKS} ranks"
    return None


def start_kernels(comm: Communicator, services: Services, device: Device) -> Kernels:
    """Raises Unsuitable on all ranks or on none."""
    memory: Any = None

    def check() -> None:
        if device.vendor == "amd" and services.settings.gpu != "kernels":
            raise RuntimeError(
                "on AMD's GPUs a running kernel need not see a peer's stores to cached memory. "
                "PLAIT_GPU=host ends this warning, and PLAIT_GPU=kernels takes the risk"
            )
        device.require_compiler()

    def offer() -> Any:
        nonlocal memory
        memory = device.allocate(layout.memory_bytes(comm.size))
        offers = [peer != comm.rank and memory.offer() for peer in range(comm.size)]
        facts = {"identity": device.identity, "multiprocessors": device.multiprocessors}
        return facts | {"bus": device.bus, "offers": offers}

    def accept() -> Any:
        for peer, peer_info in enumerate(peer_infos):
            if not device.reaches(peer_info["identity"]):
                raise RuntimeError(f"its GPU has no peer access to rank {peer}'s")
            own = peer == comm.rank
            memories.append(
                memory.own.data_ptr() if own else memory.accept(peer_info["offers"][comm.rank])
            )
        # One rank asks, since those in other containers might get other answers.
        return (
            None
            if comm.rank
            else _describe(device.vendor, [peer_info["bus"] for peer_info in peer_infos])
        )

    try:
        memories: list[int] = []
        _together(comm, services, "cannot run kernels", check)
        peer_infos = _together(comm, services, "cannot share its GPU's memory", offer)
        name, switches, links = _together(comm, services, "cannot map its peers' memory", accept)[0]
        topology = Topology((0,) * comm.size, name=name, switches=tuple(switches))
        if links is not None:
            topology = replace(topology, links=tuple(Link(*link) for link in links))
        blocks, made = _resident_blocks(peer_infos), []

        def make() -> None:
            made.append(Kernels(device, comm.rank, topology, memory, memories, blocks))

        _together(comm, services, "cannot allocate memory for its kernels", make)
        (kernels,) = made
        precisions = {Precision.exact, *(services.settings.precision or {}).values()}
        sums = [Arithmetic(name, "sum", False) for name in USUAL_TYPES]
        load_together(comm, services, kernels, list(product(sums, sorted(precisions))))
        _self_test(comm, services, kernels)
    except BaseException:
        if memory:
            memory.close()
        raise
    watch_kernels(comm, kernels.status_memory, kernels.status_memory.data_ptr())
    services.log(f"kernels run on {topology}")
    return kernels


def load_together(
    comm: Communicator,
    services: Services,
    kernels: Kernels,
    calls: list[tuple[Arithmetic, Precision]],
    label: str = _LABEL,
) -> None:
    """Load all kernels that such calls may get, and return once every rank has.

    Loading waits for the GPU's running kernels, and those may be waiting for a peer. Ranks first
    compile a share each, and then find the others' in Triton's cache on disk.
    """
    from plait.gpu.executor.dynamic_counts import load_helpers

    variants = dict.fromkeys(each for call in calls for each in variants_for(*call))
    loads: list[Callable[[], object]] = [partial(kernels.load, each) for each in variants]
    types = {each.type for each, _ in calls if each.op == "sum"}
    loads += [partial(load_helpers, kernels, name) for name in sorted(types)]

    def load(share: list[Callable[[], object]]) -> None:
        for each in share:
            each()

    for share in loads[comm.rank :: comm.size], loads:
        _together(comm, services, "cannot compile a kernel", partial(load, share), label)


def _resident_blocks(peer_infos: list[Any]) -> int:
    """A multiprocessor for each, of those that a rank has to itself if ranks share a GPU."""
    sharing = Counter(peer_info["identity"] for peer_info in peer_infos)
    room = min(
        peer_info["multiprocessors"] // sharing[peer_info["identity"]] for peer_info in peer_infos
    )
    if not room:
        raise Unsuitable("more ranks share a GPU than it has multiprocessors")
    return min(room, layout.MAX_BLOCKS)


def _together(
    comm: Communicator,
    services: Services,
    trouble: str,
    step: Callable[[], Any],
    label: str = _LABEL,
) -> list[Any]:
    """Every rank's result."""
    try:
        outcome = [step(), None]
    except Exception as error:
        outcome = [None, str(error).strip().partition("\n")[0] or type(error).__name__]
    outcomes = services.exchange(comm, label, outcome)
    if failed := [rank for rank, (_, why) in enumerate(outcomes) if why]:
        others = f" (as for {name_ranks(failed[1:])})" if failed[1:] else ""
        raise Unsuitable(f"rank {failed[0]} {trouble}: {outcomes[failed[0]][1]}{others}")
    return [result for result, _ in outcomes]


def _describe(vendor: str, buses: list[str]) -> Any:
    from plait.topology.gpus import discover_gpus

    found = discover_gpus(vendor, buses) if vendor else Topology((), name="Triton's interpreter")
    return found.name, found.switches, found.links


def _self_test(comm: Communicator, services: Services, kernels: Kernels) -> None:
    """A sum in each protocol, long enough to use every slot again, against the engine's bits."""
    if comm.size == 1:
        return
    device, trials = kernels.device, []
    values = np.random.default_rng(comm.rank)
    for protocol, slots in layout.SLOTS.items():
        x = values.standard_normal((slots + 1) * layout.SLICE_BYTES[protocol] // 2 - 3, np.float32)
        options = {"algorithm": "one_shot", "precision": "exact", "_label": _LABEL}
        trials.append((protocol, x, comm.all_reduce(x.copy(), **options)))  # type: ignore[arg-type]
    ready = []

    def prepare() -> None:
        for protocol, x, _ in trials:
            wanted = Constraints("one_shot", Protocol(protocol), channels=2)
            call = wanted, x.nbytes, Gpu(LIMITS, kernels.blocks)
            candidate = ranked_candidates("all_reduce", kernels.topology, 0, *call)[0].candidate
            launch = kernels.prepare(
                candidate, x.nbytes, find_arithmetic("float32", "sum"), Lengths.EVEN
            )
            ready.append((launch, torch.from_numpy(x).to(device.torch_device)))

    def run() -> None:
        # The watchdog would end the communicator, which can still work through the host.
        timer = threading.Timer(_SELF_TEST_SECONDS, kernels.stop)
        timer.start()
        try:
            for launch, x in ready:
                address = x.data_ptr()
                kernels.run(launch, stamp_of(0, 1), address, address, x.nbytes, x.nbytes)
            if (stream := device.current_stream()) is not None:
                await_events([stream.record_event()], lambda _: None)
        except BaseException:
            kernels.stop()
            raise
        finally:
            timer.cancel()
            timer.join()
        if kernels.status[layout.STOP // 8]:
            raise RuntimeError(f"it did not end within {_SELF_TEST_SECONDS:g} s")
        for (protocol, _, expected), (_, x) in zip(trials, ready, strict=True):
            if wrong := np.count_nonzero(x.cpu().numpy() != expected):
                raise RuntimeError(f"{wrong} sums differ from the host's in {protocol.name}")

    _together(comm, services, "cannot prepare the kernels' self-test", prepare)
    _together(comm, services, "failed the kernels' self-test", run)
