"""Which calls a loader picks a file for, and how it measures them.

A loader compares a call's collective, ranks, mode and size with the file's. It never looks at a
root or a peer, so the size window is all that can keep a file from a call that it is wrong for.
"""

from plait.msccl.xml.document import COLLECTIVES, Document

DEFAULT_END = 1 << 27  # What MSCCL takes for a missing maxBytes.
NO_END = 1 << 40  # Bytes, for a loader that does not take 0 for that.

# The least and most bytes of a window that holds no call. The later loaders take an upper end of 0
# for none. MSCCL's end is exclusive, so it reads 2 and 2: it would refuse ends that cross.
EMPTY_WINDOW = 2, 1

# RCCL's and Azure's parsers multiply a call's count by the ranks for allgather, reducescatter and
# alltoall, but not for these. So nchunksperloop and the window measure one rank's block.
COUNTED_BY_BLOCK = ("gather", "scatter")


def counts_one_block(document: Document) -> bool:
    """Whether a gather or scatter is measured as loaders do, and not by the root's whole array.

    Plait reads both, and tells them apart by the sizes that the ranks declare.
    """
    longest = max((max(gpu.i_chunks, gpu.o_chunks) for gpu in document.gpus), default=0)
    return document.coll in COUNTED_BY_BLOCK and longest == document.ngpus * document.nchunksperloop


def ignored_argument(coll: str, ranks: int) -> str | None:
    """The argument of a call that a file is right for only one value of."""
    if coll in ("send", "recv"):
        return "peer"
    kind = COLLECTIVES[coll]
    return "root" if kind and kind.has_root and ranks > 1 else None


def window_end(document: Document) -> int:
    """`maxBytes` as MSCCL reads it."""
    return DEFAULT_END if document.maxBytes is None else document.maxBytes


def has_empty_window(document: Document) -> bool:
    least, most = document.minBytes or 0, document.maxBytes
    if document.outofplace is None:
        return least >= window_end(document)
    return bool(most and least > most)
