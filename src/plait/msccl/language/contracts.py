"""The contract, in Plait's terms, that a traced program is proved against."""

from collections import Counter

from plait import language
from plait.language.collectives import max_blocks
from plait.language.outcome import tabulate
from plait.language.places import SCRATCH
from plait.language.program import Program
from plait.language.tabulated import Tabulated
from plait.msccl.language.collectives import Collective
from plait.msccl.language.contents import Buffer, Buffers
from plait.msccl.xml.document import COLLECTIVES


def has_one_array(collective: Collective, buffers: list[Buffers], program: Program) -> bool:
    """A custom collective may say that it is in place, and yet be traced with two arrays."""
    if not collective.inplace:
        return False
    if all(own.get(Buffer.input) is own.get(Buffer.output) for own in buffers):
        return True
    named = {c.place.buffer for op in program.operations for c in (*op.sources, op.target)}
    return len(named - {SCRATCH}) < 2


def find_contract(
    collective: Collective, buffers: list[Buffers], program: Program, one_array: bool
) -> language.Collective:
    """That of the collective's name, by which a loader will choose the file.

    Where the name has none, the contract is to compute what the program does.
    """
    ranks = len(buffers)
    sizes = [(len(own.get(Buffer.input, ())), len(own.get(Buffer.output, ()))) for own in buffers]
    whole = max(map(max, sizes))
    if one_array:
        sizes = [(whole, whole)] * ranks
    label = collective.name if collective.name in COLLECTIVES else "custom"
    table = Tabulated(ranks, sizes=tuple(sizes), label=label)
    kind = COLLECTIVES[label]
    if kind is None:
        return tabulate(program, table, one_array)
    blocks = max_blocks(kind(ranks))
    root = getattr(collective, "root", None) if kind.has_root else 0
    if root is None and kind in (language.Broadcast, language.Scatter):
        root = next((operation.sources[-1].rank for operation in program.operations), 0)
    if root is None:
        heard = Counter(
            rank
            for (rank, _), inputs in tabulate(program, table, one_array).results.items()
            for giver, _ in inputs
            if giver != rank
        )
        root = max(range(ranks), key=heard.__getitem__)
    return kind(ranks, root, max(whole // blocks, 1))
