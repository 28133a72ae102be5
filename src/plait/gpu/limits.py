"""The kernel's limits, as the planner takes them."""

from plait.compiler.plan import Precision, Protocol
from plait.gpu import layout, table
from plait.gpu.variants import Variant
from plait.planner.cost.gpu import KernelLimits


def _accesses(protocol: Protocol, precision: Precision, computes: bool) -> int:
    """Those of a sum of float32 stand for every type's."""
    variant = Variant(protocol, precision=precision)
    return (variant.computing if computes else variant.copying).accesses


LIMITS = KernelLimits(
    rows=layout.ROWS,
    slice_bytes=layout.SLICE_BYTES,
    row_access_bytes=layout.ROW_ACCESS_BYTES,
    accesses=_accesses,
    operands=layout.COLUMNS,
    parts=table.MAX_PARTS,
    connections=layout.CONNECTIONS,
    scratch_bytes=layout.SCRATCH_BYTES,
)
