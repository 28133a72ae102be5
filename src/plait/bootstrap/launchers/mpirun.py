"""Under mpirun, rank 0 posts its whereabouts and a secret in the launcher's store."""

import atexit
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import NamedTuple

from plait.bootstrap import addresses, root_address, schema
from plait.bootstrap.addresses import LOOPBACK
from plait.bootstrap.deadline import Deadline
from plait.bootstrap.launchers import environment, pmi, pmix
from plait.bootstrap.launchers.environment import OPEN_MPI
from plait.bootstrap.macs import mac
from plait.bootstrap.root_address import EVERYWHERE, RootAddress
from plait.bootstrap.shared_listener import SharedListener
from plait.errors import PlaitError, StallError
from plait.settings import Settings

_Share = Callable[[str, Deadline], AbstractContextManager[Callable[[int], str]]]
_REMEDY = "Set MASTER_ADDR and MASTER_PORT, and the ranks will meet without the launcher's help"


class _RootInfo(NamedTuple):
    root: RootAddress
    secret: str


# The launcher is asked once: MPI may close the connection later, and a failure leaves it unusable.
_outcome: _RootInfo | PlaitError | None = None


def through_pmi(
    rank: int, size: int, settings: Settings, deadline: Deadline
) -> tuple[RootAddress, str]:
    return _once(partial(pmi.share, rank), rank, size, settings, deadline)


def through_pmix(
    rank: int, size: int, settings: Settings, deadline: Deadline
) -> tuple[RootAddress, str]:
    if library := pmix.find_library():
        return _once(partial(pmix.share, library), rank, size, settings, deadline)
    # Open MPI 4 may have PMIx built in, out of reach. It does give each job a random key.
    key = environment.launchers_secret()
    if not key or not OPEN_MPI.is_on_one_host(size):
        raise ValueError(f"{size} ranks need a place to meet, and libpmix is missing. {_REMEDY}")
    return root_address.for_job(key, [LOOPBACK], "this host's loopback", settings.ports), key


def _once(
    share: _Share, rank: int, size: int, settings: Settings, deadline: Deadline
) -> tuple[RootAddress, str]:
    global _outcome
    if _outcome is None:
        port = None if rank else _keep_port(settings)  # If this fails, a later init may try again.
        _outcome = PlaitError(
            f"an earlier init was cut short while it asked the launcher. {_REMEDY}"
        )
        try:
            _outcome = (
                _publish(share, port, size, settings, deadline) if port else _hear(share, deadline)
            )
        except StallError:
            raise
        except PlaitError as error:
            _outcome = PlaitError(f"rank {rank} cannot find its peers: {error}. {_REMEDY}")
    if isinstance(_outcome, PlaitError):
        raise _outcome
    return _outcome.root._replace(name=_outcome.secret), _outcome.secret


def _network() -> str:
    return mac(b"", b"plait network", addresses.network().encode())[:8].hex()


def _publish(
    share: _Share, port: int, size: int, settings: Settings, deadline: Deadline
) -> _RootInfo:
    secret, network = os.urandom(32).hex(), _network()
    text = ",".join([network, secret, str(port), *addresses.offer(settings.interface)])
    with share(text, deadline) as read:
        # A late rank may be anywhere, unless the launcher says otherwise.
        same_network = (network, "") if OPEN_MPI.is_on_one_host(size) else (network,)
        inside = all(read(peer) in same_network for peer in range(1, size))
    hosts = [LOOPBACK if inside else EVERYWHERE]
    return _RootInfo(
        RootAddress(hosts, [port], f"port {port}", is_shared=bool(settings.ports)), secret
    )


def _keep_port(settings: Settings) -> int:
    """Until exit, since every later start-up of this process has the same port."""
    kept = ExitStack()
    atexit.register(kept.close)
    if settings.ports:
        # It must be free on every address that the rendezvous may need.
        with root_address.listen_shared([EVERYWHERE], settings.ports, 0) as trial:
            return kept.enter_context(SharedListener([LOOPBACK], [trial.port], 0)).port
    return int(kept.enter_context(root_address.reserve()).getsockname()[1])


def _hear(share: _Share, deadline: Deadline) -> _RootInfo:
    with share(_network(), deadline) as read:
        words = read(0).split(",")
    match words:
        case [network, secret, port, *offered] if (
            port.isdecimal() and int(port) < 1 << 16 and all(map(addresses.is_address, offered))
        ):
            hosts = [LOOPBACK] if network == _network() else addresses.choose(offered)
        case _:
            raise schema.malformed(0)
    if not hosts:
        raise PlaitError(
            f"it has no route to an address of rank 0 ({', '.join(offered) or 'none'})"
        )
    return _RootInfo(
        RootAddress(hosts, [int(port)], f"port {port} of {' or '.join(hosts)}"), secret
    )
