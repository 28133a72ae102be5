"""What a program computes, for a collective that has no other contract."""

from collections import Counter
from dataclasses import replace

from plait.language.cells import cells_apart, cells_in_one_array
from plait.language.places import INPUT, OUTPUT
from plait.language.program import Program
from plait.language.tabulated import Spot, Tabulated


def tabulate(program: Program, table: Tabulated, one_array: bool = False) -> Tabulated:
    """`table` with the program's results."""
    cells = (cells_in_one_array if one_array else cells_apart)(table)
    memory: dict[int, Counter[Spot]] = {
        cells[rank][INPUT] + position: Counter([(rank, position)])
        for rank, (inputs, _) in enumerate(table.sizes)
        for position in range(inputs)
    }
    for operation in program.operations:
        operands = (operation.target, *operation.sources)
        target, *sources = (cells[c.rank][c.place.buffer] + c.place.position for c in operands)
        for k in range(operation.chunks):
            first, *others = (memory.get(source + k) or Counter() for source in sources)
            memory[target + k] = sum(others, first)
    results = {
        (rank, position): memory[cells[rank][OUTPUT] + position]
        for rank, (_, outputs) in enumerate(table.sizes)
        for position in range(outputs)
        if cells[rank][OUTPUT] + position in memory
    }
    return replace(table, results=results)
