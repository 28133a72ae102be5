"""Checks the arguments of `plait.explain` and `plait.gpu.explain`, and states them as a call."""

import operator
from collections.abc import Sequence

from plait import algorithms
from plait.compiler.plan import Precision, Protocol
from plait.language import Algorithm, Schedule
from plait.language.collectives import COLLECTIVES, max_blocks
from plait.language.composition import Composer
from plait.planner.spec import CallSpec, Constraints, Rounding, find_precision
from plait.topology import Topology


def read_call(
    collective: str,
    ranks: int | Topology,
    nbytes: int,
    *,
    root: int = 0,
    dtype: str = "float32",
    op: str = "sum",
    counts: Sequence[int] | None = None,
    rounds_once: bool = False,
    reproducible: bool = False,
    algorithm: str | Algorithm | Composer | Schedule | None = None,
    protocol: str | None = None,
    channels: int | None = None,
    threads: int = 1,
    precision: str | None = None,
    element_bytes: int | None = None,
    may_be_exact: bool = False,
) -> tuple[Topology, int, int, Constraints]:
    """From `explain`'s arguments: the topology, the root, a block's bytes and what is fixed."""
    algorithms.names(collective)  # Refuses an unknown one.
    if not isinstance(ranks, Topology):
        ranks = Topology((0,) * COLLECTIVES[collective](ranks).ranks)
    if not hasattr(nbytes, "__index__"):
        raise TypeError(f"nbytes must be a whole number of bytes, not {nbytes!r}")
    if nbytes < 0:
        raise ValueError(f"an array cannot have {nbytes} bytes")
    if protocol is not None and protocol not in Protocol.__members__:
        raise ValueError(f"unknown protocol {protocol!r}: choose from ll, ll128, simple")
    if channels is not None and operator.index(channels) < 1:
        raise ValueError(f"a schedule needs at least one channel, not {channels}")
    if operator.index(threads) < 1:
        raise ValueError(f"a call needs at least one thread, not {threads}")
    wanted = find_precision(precision)
    if wanted and element_bytes not in (None, 2, 4):
        raise ValueError(f"a precision is for floats of 2 or 4 bytes, not {element_bytes}")

    spec = CallSpec(collective, dtype, op, counts is not None)
    spec.check(wanted)
    if not (wanted and element_bytes):
        element_bytes = spec.element_bytes
    contract = COLLECTIVES[collective](ranks.ranks, root)
    block = nbytes // max_blocks(contract)
    if counts is not None:
        block = _longest_block(nbytes, element_bytes, counts, ranks.ranks)
    key = spec.plan_key(root, reproducible)._replace(
        rounding=max(spec.rounding, Rounding.SELDOM if rounds_once else Rounding.ANY),
        element_bytes=element_bytes,
        precision=Precision.exact if may_be_exact else wanted,
    )
    constraints = key.constraints(
        algorithm, Protocol[protocol] if protocol else None, channels, wanted, threads
    )
    return ranks, root if contract.has_root else 0, block, constraints


def _longest_block(nbytes: int, element_bytes: int, counts: Sequence[int], ranks: int) -> int:
    rows = list(map(operator.index, counts))
    if len(rows) != ranks:
        raise ValueError(f"counts needs one number for each of {ranks} ranks, not {len(rows)}")
    if min(rows) < 0:
        raise ValueError(f"a count cannot be {min(rows)}")
    if sum(rows) > nbytes // element_bytes or (nbytes and not any(rows)):
        raise ValueError(
            f"an array of {nbytes} bytes cannot have {sum(rows)} rows "
            f"of {element_bytes}-byte elements"
        )
    return nbytes * max(rows) // max(sum(rows), 1)
