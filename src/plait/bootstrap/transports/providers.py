"""Which of libfabric's providers and devices a rank uses, and with what settings."""

import os
import re
import resource
from collections.abc import Sequence
from pathlib import Path

from plait import _native
from plait.bootstrap.transports.endpoints import Startup
from plait.topology import interfaces, rdma, sysfs

_VERBS = "verbs;ofi_rxm"

# For Slingshot, for EFA, and for InfiniBand, RoCE and iWARP. A machine with one of the first two
# was built round it, so they come first. Providers that run on sockets are slower than plain TCP.
_RDMA_PROVIDERS = ("cxi", "efa", _VERBS)

# From this version on, Linux gives a child its own copy of every page that a device has pinned.
_FORK_SAFE_KERNEL = (5, 12)

# Those that move long payloads between arrays. efa and cxi have no connected endpoints, and a
# socket copies a payload anyway.
_ZERO_COPY_PROVIDERS = (_VERBS,)

# From this version on, a userfaultfd can tell that no change to memory is still unreported.
_ZERO_COPY_KERNEL = (5, 15)

# An estimate of the length whose two copies take as long as the round trip that saves them.
_MIN_ZERO_COPY_BYTES = 64 << 10

_CAP_IPC_LOCK = 14

# The number of peers for which rxm sizes its completion queue, unless it is told otherwise.
_USUAL_UNIVERSE = 1024

# Soft-RoCE's queues have at most 32,767 entries, and rxm asks for 256 for each peer.
_SOFT_ROCE_UNIVERSE = 127


def choose(startup: Startup, one_machine: bool, longest_message: int) -> _native.FabricOffer:
    """Raises RuntimeError with the reason if there is no provider that this rank may use."""
    forced = startup.settings.transport == "fabric"
    if not forced and (why := startup.peer_infos[startup.rank]["no_rdma"]):
        raise RuntimeError(why)
    own, devices = startup.endpoints[startup.rank].ports[0][0], rdma.find_devices()
    _configure(startup.size, devices)
    offers = _native.fabric_offers(longest_message)
    on_devices = [offer for offer in offers if offer.provider in _RDMA_PROVIDERS]
    # A provider that runs on sockets may listen only where TCP does.
    on_sockets = [each for each in offers if forced and each.host == own and each not in on_devices]
    if not forced and any(device.driver == "cxi" for device in devices):
        # The registration cache is on, so verbs is not safe.
        on_devices = [offer for offer in on_devices if offer.provider != _VERBS]
    nearest = [_nearest(startup, on_devices, devices, own)] if on_devices else []
    others = [offer for offer in offers if forced and not offer.host]
    usable = (*on_sockets, *nearest) if one_machine else (*nearest, *on_sockets)
    for offer in (*usable, *others):
        if offer.provider == "tcp;ofi_rxm":
            # In libfabric 1.17 it crashes if a connection ends halfway through a remote read, and
            # drops sound connections if told to write instead. No packet is this long.
            os.environ.setdefault("FI_OFI_RXM_EAGER_LIMIT", str(2 << 20))
        return offer
    wanted = f"provider for {own}" if forced else "RDMA provider"
    named = os.environ.get("FI_PROVIDER")
    raise RuntimeError(
        f"libfabric has no {wanted}" + (f" with FI_PROVIDER={named}" if named else "")
    )


def enable_zero_copy(endpoint: _native.Fabric, offer: _native.FabricOffer) -> str | None:
    """Returns why long payloads are copied, if they are."""
    if offer.provider not in _ZERO_COPY_PROVIDERS:
        return f"the provider is {offer.provider}"
    if _kernel_version() < _ZERO_COPY_KERNEL:
        return "Linux is older than {}.{}".format(*_ZERO_COPY_KERNEL)
    try:
        endpoint.open_bulk(offer, _MIN_ZERO_COPY_BYTES, _max_registered_bytes())
    except (RuntimeError, OSError) as error:
        return str(error)
    return None


def _max_registered_bytes() -> int:
    """Packets and the provider need locked memory too, and cannot do without it."""
    share = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 16
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or _may_lock_any_amount():
        return share
    return min(share, limit // 4)


def _may_lock_any_amount() -> bool:
    """Containers are often given this capability in place of a higher limit."""
    held = re.search(r"CapEff:\s*([0-9a-f]+)", sysfs.read(Path("/proc/self/status")))
    return bool(held and int(held[1], 16) >> _CAP_IPC_LOCK & 1)


def device_name(offer: _native.FabricOffer) -> str:
    """As Linux has it. EFA adds the kind of endpoint."""
    return offer.device.removesuffix("-rdm")


def _nearest(
    startup: Startup, offers: list[_native.FabricOffer], devices: Sequence[rdma.Device], own: str
) -> _native.FabricOffer:
    """Of the best provider's fastest devices, or of those that PLAIT_INTERFACE names."""
    named = {each.address for each in interfaces.choose(startup.settings.interface, own)}

    def merit(offer: _native.FabricOffer) -> tuple[int, bool, float]:
        return -_RDMA_PROVIDERS.index(offer.provider), offer.host in named, offer.speed

    best = max(map(merit, offers))
    by_device: dict[str, _native.FabricOffer] = {}
    for offer in sorted(offers, key=lambda offer: offer.host != own):
        if merit(offer) == best:
            by_device.setdefault(device_name(offer), offer)
    known = {device.name: device for device in devices}
    candidates = [known.get(name, rdma.Device(name, "")) for name in sorted(by_device)]

    machine = startup.peer_infos[startup.rank]["machine"]
    masks = {
        rank: int(peer_info["cores"], 16)
        for rank, peer_info in enumerate(startup.peer_infos)
        if peer_info["machine"] == machine
    }
    cores = [[c for c in range(mask.bit_length()) if mask >> c & 1] for mask in masks.values()]
    return by_device[rdma.assign(candidates, cores)[list(masks).index(startup.rank)].name]


def _kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def _configure(ranks: int, devices: Sequence[rdma.Device]) -> None:
    """Replace the defaults that are unsafe. libfabric reads them once, as its providers start."""
    defaults, drivers = {}, {device.driver for device in devices}
    # EFA aborts in a fork unless it has this, or does not need it. With huge pages as well, it
    # aborts as it starts.
    if os.environ.get("FI_EFA_USE_HUGE_PAGE", "").lower() not in ("1", "on", "true", "yes"):
        defaults["FI_EFA_FORK_SAFE"] = "1"
        # Without these, verbs and cxi go on with pages that a fork has left to the child.
        if _kernel_version() < _FORK_SAFE_KERNEL:
            defaults |= {"RDMAV_FORK_SAFE": "1", "CXI_FORK_SAFE": "1", "CXI_FORK_SAFE_HP": "1"}
    # With its registration cache, verbs opens every region to remote reads, writes and atomics,
    # whatever was asked for. Plait has a cache of its own, and loses nothing. But cxi needs the
    # cache, and EFA's devices, which are listed with those of verbs, have no such fault.
    if drivers - {"efa"} and "cxi" not in drivers:
        defaults["FI_MR_CACHE_MAX_COUNT"] = "0"
    if "rxe" in drivers:
        defaults["FI_UNIVERSE_SIZE"] = str(_SOFT_ROCE_UNIVERSE)
    if ranks > _USUAL_UNIVERSE:  # Or the queue may overrun, which ends connections.
        defaults["FI_UNIVERSE_SIZE"] = str(ranks)
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
