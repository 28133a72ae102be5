"""Time a table of cases from ranks/sweep: Plait's call, its plain form, and the peers' ways."""

import re
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from operator import sub, truediv
from statistics import geometric_mean

from ranks.sweep.trials import UNSIZED, Case

from harness.interleave import Series, paired, promising, start, take_turns
from harness.jobs import Job, JobError
from harness.report import Figure, Result
from plait.cli.sizes import size_name


@dataclass
class Cell:
    """One case at one size."""

    name: str
    nbytes: int
    group: str
    plait: Series
    plain: Series | None
    peers: list[Series]

    def __str__(self) -> str:
        return f"{self.name}, {size_name(self.nbytes)}" if self.nbytes else self.name

    @property
    def best_peer(self) -> Series:
        """The one least favourable to Plait."""
        return min(self.peers, key=lambda peer: paired(sub, peer, self.plait))

    @property
    def gain(self) -> float:
        return min(paired(truediv, peer, self.plait) for peer in self.peers)


def matching(options: Namespace, names: Sequence[str]) -> list[str]:
    if found := [name for name in names if re.search(options.cases or "", name)]:
        return found
    raise JobError(f"--cases matches none of these: {'; '.join(names)}")


def selected(options: Namespace, cases: Mapping[str, Case]) -> dict[str, Case]:
    """Those that `--cases` names, with the sizes of `--sizes`."""
    names = matching(options, [name for name, case in cases.items() if case.sizes])
    return {
        name: case if case.sizes == UNSIZED else replace(case, sizes=options.sizes or case.sizes)
        for name, case in cases.items()
        if name in names
    }


def series(job: Job, nbytes: int, form: str) -> Series:
    return Series(job, nbytes, form, fewest_calls=1)


def ways(job: Job, nbytes: int, name: str) -> list[Series]:
    return [series(job, nbytes, f"{name}/{way}") for way in job.ask("ways", nbytes, name)[0]]


def sweep(
    options: Namespace, program: str, cases: Mapping[str, Case], peers: Sequence[str]
) -> list[Cell]:
    """`--contenders` chooses among the peers. Plait always runs."""
    cases = selected(options, cases)
    with ExitStack() as stack:
        names = ["plait", *(name for name in peers if name in (options.contenders or peers))]
        ours, *theirs = (stack.enter_context(start(name, 2, program)) for name in names)
        cells, groups, differences = [], [], []
        for name, case in cases.items():
            for nbytes in case.sizes:
                plait = series(ours, nbytes, name)
                plain = series(ours, nbytes, case.plain) if case.plain else None
                rivals = promising([way for job in theirs for way in ways(job, nbytes, name)])
                cells.append(Cell(name, nbytes, case.group, plait, plain, rivals))
                own, parts = [plait, *filter(None, [plain])], []
                if case.less:
                    parts = [series(ours, nbytes, case.less)]
                    parts += [ways(rival.job, nbytes, case.less)[0] for rival in rivals]
                    differences += zip([plait, *rivals], parts, strict=True)
                for each in own + parts:
                    each.calibrate()
                groups.append(own + rivals + parts)
        take_turns(groups, options.rounds or 9, calibrate=False)
    for whole, part in differences:
        whole.rounds = list(map(sub, whole.rounds, part.rounds))
    return cells


def tabulate(
    title: str, cells: list[Cell], peer: str = "best MPI", plain: str = "", ratios: bool = True
) -> Result:
    """`peer` and `plain` are the headings of those two times."""
    result = Result(title, [], [])
    has_peers = any(cell.peers for cell in cells)
    for cell in cells:
        best = cell.best_peer if cell.peers else None
        row = {"µs a call": cell.name, "Size": size_name(cell.nbytes) if cell.nbytes else None}
        row["Plait"] = cell.plait.median
        if has_peers:
            row[peer] = best and best.median
        if has_peers and ratios:
            row[f"{peer} / Plait"] = best and cell.gain
        if plain:
            row[plain] = cell.plain and cell.plain.median
        if plain and ratios:
            row[f"Plait / {plain}"] = cell.plain and paired(truediv, cell.plait, cell.plain)
        result.columns = list(row)
        result.rows.append(list(row.values()))
        entrants = filter(None, [cell.plait, cell.plain, *cell.peers])
        result.samples[str(cell)] = {f"{s.job.name}: {s.form}": s.rounds for s in entrants}
    return result


def of_group(cells: Iterable[Cell], *groups: str) -> list[Cell]:
    return [cell for cell in cells if cell.group in groups]


def gains(
    options: Namespace, cells: list[Cell], worst: float, mean: float, peer: str = "the best MPI"
) -> list[Figure]:
    """For each group, the gain over the best peer in the geometric mean and in the worst cell."""
    figures = []
    is_narrowed = options.sizes or options.cases or options.contenders
    cells = [cell for cell in cells if cell.peers]
    for group in dict.fromkeys(cell.group for cell in cells):
        name = f"{group} against {peer}{' (chosen cases)' if is_narrowed else ''}"
        members = of_group(cells, group)
        average = geometric_mean(cell.gain for cell in members)
        least = min(members, key=lambda cell: cell.gain)
        figures += [
            Figure(f"{name}, geometric mean", average, "at least", mean, "x"),
            Figure(f"{name}, worst case ({least})", least.gain, "at least", worst, "x"),
        ]
    return figures
