"""Prove the results of a symmetric schedule from rank 0's steps.

What rank 0 receives from rank r is what it sends to rank -r, rotated by r. A rotation maps the
contract to itself, so if rank 0 ends with the right values then every rank does.
"""

from plait.compiler.verifier.expressions import Piece
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.values import Run
from plait.language.cells import Cells
from plait.language.collectives import AllReduce
from plait.language.places import INPUT
from plait.language.schedule import Wire
from plait.language.symmetry import Symmetric


class SymmetricRun(Run):
    def __init__(
        self,
        graph: Graph,
        order: list[int],
        cells: Cells,
        operands: dict[int, list[int]] | None = None,
    ) -> None:
        assert isinstance(graph.schedule, Symmetric)
        self._rotation = graph.schedule.rotation
        super().__init__(graph, order, cells, operands)
        self._judge_bits()

    def received(self, numbers: list[int], peer: int) -> list[int]:
        rotation, value = self._rotation, self.table[numbers[0]]
        piece = Piece(*rotation.piece(*value.piece, peer))
        ranks, twice = rotation.mask(value.ranks, peer), rotation.mask(value.twice, peer)
        self.table.append(value._replace(piece=piece, ranks=ranks, twice=twice))
        return [len(self.table) - 1]

    def _judge_bits(self) -> None:
        """Rank 0's expressions say nothing of the order in which another rank adds."""
        values, everyone = self.values, list(range(self.collective.ranks))
        # A rotation sorts a step's sources by peer. So a step that has each rank's input from
        # that very rank adds in rank order wherever it runs.
        values.in_rank_order = all(
            [source.peer if isinstance(source, Wire) else 0 for source in step.sources] == everyone
            and (result := self.table[self.results[node][0]]).in_rank_order
            and result.depth == 1
            for node, step in enumerate(self.graph.steps)
            if len(step.sources) > 1
        )
        if values.in_rank_order or not isinstance(self.collective, AllReduce):
            return
        # The rotations of a step finish every chunk that is a multiple of the stride away.
        stride = self._rotation.strides[INPUT]
        parts = [self.table[self.results[node][0]].piece.part for node in values.completes]
        if not stride or len({part % stride for part in parts}) < len(parts):
            values.disagreement = "several ranks finish one chunk, and not in rank order"


def run_of(graph: Graph) -> type[Run]:
    return SymmetricRun if isinstance(graph.schedule, Symmetric) else Run
