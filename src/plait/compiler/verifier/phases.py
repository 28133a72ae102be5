"""Prove a composition from the contracts of its phases, whose schedules are proved on their own.

It follows what each rank holds, as bundles with the set of ranks whose inputs have been added into
them. So its time grows with the number of phases, and not with the number of steps.
"""

from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from plait.compiler.verifier.expressions import MAX_QUANTISATIONS
from plait.errors import VerificationError, name_ranks
from plait.language.collectives import REDUCTIONS, AllToAll
from plait.language.composition import EMPTY, Addition, Bundle, Composition, Phase, bits


class Proof(NamedTuple):
    completing: set[int]  # The stages that add the last contribution, where an average divides.
    rounds_once: bool  # As far as the phases themselves do.
    in_rank_order: bool  # Likewise.
    quantisations: int


class _Holding(NamedTuple):
    bundle: Bundle
    contributors: int  # A mask of ranks; zero for data that is only moved.
    quantisations: int = 0


def check_phases(composition: Composition) -> Proof:
    """For the result of the composition's rank. Every rank proves its own."""
    run = _Run(composition)
    for each in composition.sequence():
        if isinstance(each, Addition):
            run.add_inputs(each)
        else:
            run.apply(each)
    wanted = run.of_job(composition.rank, is_input=False)
    if wanted.chunks() and (
        missing := run.everyone & ~run.find(composition.rank, wanted).contributors
    ):
        run.fail(f"rank {composition.rank} ends without {name_ranks(bits(missing))}")
    return Proof(
        run.completing,
        not run.partial_stages,
        run.in_rank_order and not run.quantisations,
        run.quantisations,
    )


class _Run:
    def __init__(self, composition: Composition) -> None:
        self._composition = composition
        self._collective = composition.collective
        self._held: dict[int, list[_Holding]] = {}  # The latest last.
        self._finished = 0  # Columns.
        reduces = isinstance(self._collective, REDUCTIONS)
        self.everyone = (1 << self._collective.ranks) - 1 if reduces else 0
        self.completing: set[int] = set()
        self.partial_stages: set[int] = set()
        self.in_rank_order = True
        self.quantisations = int(composition.is_quantized)

    def fail(self, problem: str, fault: str = "result") -> NoReturn:
        raise VerificationError(f"{self._composition.name} is wrong: {problem}", fault)

    def of_job(self, rank: int, is_input: bool) -> Bundle:
        """What the job's contract gives a rank, or asks of it."""
        job = self._collective
        if isinstance(job, AllToAll):
            everyone = (1 << job.ranks) - 1
            return Bundle(1 << rank, everyone) if is_input else Bundle(everyone, 1 << rank)
        blocks = job.input_blocks(rank) if is_input else job.output_blocks(rank)
        # The blocks of the other built-in collectives are consecutive.
        return (
            Bundle(1, ((1 << len(blocks) * job.parts) - 1) << blocks[0] * job.parts)
            if blocks
            else EMPTY
        )

    def apply(self, phase: Phase) -> None:
        group, reduces = phase.group, phase.reduces
        if len(set(group)) < len(group):
            self.fail(f"a phase has a rank twice: {group}")
        contract = phase.algorithm.collective(len(group))
        unions: dict[object, Bundle] = {}

        def union(blocks: Iterable[int]) -> Bundle:
            if blocks not in unions:
                unions[blocks] = self._union(phase.bundles[block] for block in blocks)
            return unions[blocks]

        needs = ((rank, union(contract.input_blocks(member))) for member, rank in enumerate(group))
        held = [self.find(rank, bundle) for rank, bundle in needs if bundle.rows]
        if not held:
            return
        inputs, times = [each.contributors for each in held], max(h.quantisations for h in held)
        whole = self._composition
        is_quantized = whole.is_quantized and not whole.carries_inputs(phase)
        if reduces:
            result = self._add_up(phase, inputs, union(contract.input_blocks(0)))
            times += phase.quantizes + (is_quantized and result == self.everyone)
            if times > MAX_QUANTISATIONS:
                self.fail(f"{name_ranks(group)} quantize a value for the third time", "precision")
            self.quantisations = max(self.quantisations, times)
        elif inputs.count(result := inputs[0]) < len(inputs):
            self.fail(f"{name_ranks(group)} pass on sums of different ranks together")
        elif phase.quantizes or (is_quantized and result != self.everyone):
            self.fail(f"{name_ranks(group)} quantize a sum that they only pass on", "precision")
        for member, rank in enumerate(group):
            if (bundle := union(contract.output_blocks(member))).rows:
                self._hold(rank, _Holding(bundle, result, times))

    def add_inputs(self, addition: Addition) -> None:
        """Only the composition's rank is shown to have its operands. Each other proves its own."""
        composition = self._composition
        if not self.everyone:
            self.fail(f"{self._collective} has nothing to add")
        if own := addition.columns[composition.rank]:
            self.find(composition.rank, Bundle(self.everyone, own))
        self.quantisations += composition.quantizes_inputs
        self.completing.add(addition.stage)
        # In place, the sums overwrite the inputs. So from here on no rank holds anything else.
        for rank in range(self._collective.ranks):
            sums = Bundle(1, addition.columns[rank])
            self._finish([rank], sums)
            self._held[rank] = [_Holding(sums, self.everyone, self.quantisations)]

    def _finish(self, ranks: Iterable[int], bundle: Bundle) -> None:
        """Each chunk is finished in one place, so all ranks get the same bits."""
        if self._finished & bundle.columns:
            self.fail(f"{name_ranks(ranks)} finish chunks that others have finished")
        self._finished |= bundle.columns

    def _add_up(self, phase: Phase, inputs: list[int], bundle: Bundle) -> int:
        total = 0
        for contributors in inputs:
            if total & contributors or not contributors:
                self.fail(f"{name_ranks(phase.group)} count a contribution more than once")
            if total:  # Only the first may be a partial sum.
                self.in_rank_order &= contributors.bit_count() == 1 and contributors > total
            total |= contributors
        if total == self.everyone:
            self._finish(phase.group, bundle)
            self.completing.add(phase.stage)
        else:
            self.partial_stages.add(phase.stage)
        if self.completing & self.partial_stages:
            self.fail(f"stage {phase.stage} finishes some of its sums only")
        return total

    def find(self, rank: int, bundle: Bundle) -> _Holding:
        """A rank's latest version of these chunks."""
        for holding in reversed(self._holdings(rank)):
            rows, columns = holding.bundle
            if rows & bundle.rows and columns & bundle.columns:
                if rows & bundle.rows == bundle.rows and columns & bundle.columns == bundle.columns:
                    return holding
                if holding.contributors:  # Data that is only moved is the same in every version.
                    break
        self.fail(f"rank {rank} is to pass on or end with chunks that it does not hold")

    def _holdings(self, rank: int) -> list[_Holding]:
        if rank not in self._held:
            self._held[rank] = self._inputs(rank)
        return self._held[rank]

    def _inputs(self, rank: int) -> list[_Holding]:
        given, row = self.of_job(rank, True), 1 << rank
        if addition := self._composition.addition:
            kept = addition.columns[rank]
        elif isinstance(self._collective, AllToAll):
            kept = 1 << rank
        else:
            return [_Holding(given, self.everyone & row)]
        # What arrives for the rank joins the second.
        return [_Holding(Bundle(row, given.columns), 0), _Holding(Bundle(row, kept), 0)]

    def _hold(self, rank: int, new: _Holding) -> None:
        held = self._holdings(rank)
        rows, columns = held[-1].bundle
        if held[-1][1:] == new[1:] and columns == new.bundle.columns:
            held[-1] = new._replace(bundle=Bundle(rows | new.bundle.rows, columns))
        else:
            held.append(new)

    def _union(self, bundles: Iterable[Bundle]) -> Bundle:
        rows = columns = 0
        for bundle in bundles:
            if bundle.rows and bundle.columns:
                if rows and (
                    (bundle.rows != rows or bundle.columns & columns)
                    and (bundle.columns != columns or bundle.rows & rows)
                ):
                    self.fail("the blocks of a phase overlap, or do not make a bundle together")
                rows, columns = rows | bundle.rows, columns | bundle.columns
        return Bundle(rows, columns)
