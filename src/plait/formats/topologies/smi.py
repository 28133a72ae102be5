"""The table that `nvidia-smi topo -m` prints, and the machine that it suggests."""

import re
from itertools import pairwise, permutations, takewhile
from typing import NamedTuple, NoReturn

from plait._util.text import printable
from plait._util.units import bandwidth_text
from plait.topology import Topology, speeds
from plait.topology.machines import Device, Machine, groups
from plait.topology.speeds import USUAL_PCIE

MAX_DEVICES = 1024

# Text that has been pasted often keeps its colour codes without their escape character.
_COLOUR = re.compile(r"(?:\x1b|\^\[|\\e|\\033|\\x1b|[\u241b\u2190\ufffd])?\[[0-9;]*m")
_GPU = re.compile("GPU[0-9]+")
_CELL = re.compile("NV[1-9][0-9]{0,2}|PIX|PXB|PHB|NODE|SYS|SOC")
_MAX_NVLINKS = 18  # That one GPU has, up to Blackwell.


class Table(NamedTuple):
    names: list[str]  # The GPUs, and then the NICs.
    cells: list[list[str]]  # A row for each GPU, with a cell for each name.
    affinities: list[str]  # The cores near each GPU, if given.

    def nvlinks(self) -> list[list[int]]:
        gpus = len(self.cells)
        return [[int(c[2:]) if c[:2] == "NV" else 0 for c in row[:gpus]] for row in self.cells]

    def pci_path(self, a: int, b: int) -> str:
        cell = self.cells[a][b] if a < len(self.cells) else ""
        if cell.startswith("NV") and b < len(self.cells):  # It hides the way over PCIe.
            return "NODE" if self.affinities[a] == self.affinities[b] else "SYS"
        return cell


def has_table(text: str) -> bool:
    return bool(_headings(_lines(text)))


def read_table(text: str, source: str) -> Table:
    def fail(line: int, problem: str) -> NoReturn:
        raise ValueError(f"{source}:{line}: {printable(problem)}")

    lines = _lines(text)
    wrong = (
        "this is not the output of `nvidia-smi topo -m`, "
        "which has a heading with GPU0, GPU1 and so on, and then one row for each GPU"
    )
    if not (starts := _headings(lines)):
        fail(1, wrong)
    if len(starts) > 1:
        fail(lines[starts[1]][0], "a second table starts here, but a topology is one machine's")
    (top, heading), *rows = lines[starts[0] :]
    names = list(takewhile(lambda word: word not in ("CPU", "NUMA", "GPU"), heading))
    gpus = list(takewhile(_GPU.fullmatch, names))
    if len(names) > MAX_DEVICES:
        fail(top, f"the table has more than the limit of {MAX_DEVICES:,} GPUs and NICs")
    table = Table([printable(name[:40]) for name in names], [], [])
    for at, gpu in enumerate(gpus):
        if at >= len(rows) or rows[at][1][0] != gpu:
            fail(rows[min(at, len(rows) - 1)][0], f"the row of {gpu[:40]} is missing, so {wrong}")
        line, (_, *words) = rows[at]
        words += [""] * (len(names) + 1 - len(words))
        for column, (name, cell) in enumerate(zip(table.names, words, strict=False)):
            if not (cell == "X" if column == at else _CELL.fullmatch(cell)):
                found = repr(cell[:40]) if cell else "nothing"
                fail(line, f"row {table.names[at]} has {found} under {name}")
            if column < at and cell != table.cells[column][at]:
                other = f"row {name} has {table.cells[column][at]} under {table.names[at]}"
                fail(line, f"row {table.names[at]} has {cell} under {name}, but {other}")
        if _CELL.fullmatch(words[len(names)]):
            fail(line, f"row {table.names[at]} has more cells than the heading has devices")
        table.cells.append(words[: len(names)])
        table.affinities.append(words[len(names)])
    return table


def read(text: str, source: str) -> Topology:
    table, machine = read_table(text, source), Machine()
    count = len(table.cells)
    devices = [
        Device("gpu", name, USUAL_PCIE)
        if at < count
        else Device("nic", name, USUAL_PCIE, port=USUAL_PCIE)
        for at, name in enumerate(table.names)
    ]
    _add_nvlinks(machine, table.nvlinks(), devices)
    machine.assume(
        "The table gives no speeds, so each PCIe link, and each NIC, carries "
        f"{bandwidth_text(USUAL_PCIE)}: 16 lanes of PCIe 4.0."
    )
    machine.add_host(devices, table.pci_path)
    return machine.topology(source, devices[:count])


def _lines(text: str) -> list[tuple[int, list[str]]]:
    lines = enumerate(_COLOUR.sub("", text).splitlines(), 1)
    return [(number, words) for number, line in lines if (words := line.split())]


def _headings(lines: list[tuple[int, list[str]]]) -> list[int]:
    return [
        at
        for at, ((_, words), (_, below)) in enumerate(pairwise(lines))
        if _GPU.fullmatch(words[0]) and below[:2] == [words[0], "X"]
    ]


def _add_nvlinks(machine: Machine, counts: list[list[int]], gpus: list[Device]) -> None:
    rate = speeds.USUAL_NVLINK
    for group in groups(range(len(counts)), lambda a, b: counts[a][b] > 0):
        if not (found := {counts[a][b] for a, b in permutations(group, 2)}):
            continue
        machine.assume(
            f"One NVLink carries {bandwidth_text(rate)} each way, as NCCL plans for Volta to "
            "Hopper. Blackwell's carry twice that."
        )
        # Through a switch, the table shows all of a GPU's links towards every peer.
        if len(found) == 1 and (count := max(found)) * (len(group) - 1) > _MAX_NVLINKS:
            machine.assume(
                f"No GPU has {count} NVLinks for each of {len(group) - 1} peers, "
                f"so each has {count} in all, to an NVSwitch that never blocks."
            )
            nvswitch = Device("nvswitch", "NVSwitch")
            for member in group:
                machine.link(gpus[member], nvswitch, count * rate)
            continue
        machine.assume("NVLinks join GPUs directly, with no NVSwitch.")
        for a, b in permutations(group, 2):
            if counts[a][b]:
                machine.link(gpus[a], gpus[b], counts[a][b] * rate)
