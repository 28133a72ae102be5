"""Answers the engine's first call of each kind with plans for every length."""

import warnings
from dataclasses import dataclass

from plait.compiler import verify
from plait.compiler.binding import bind
from plait.compiler.plan import Plan
from plait.planner.choice import Constraints, table
from plait.runtime.settings import Settings
from plait.topology import Topology


@dataclass(frozen=True)
class Planning:
    name: str
    rank: int
    topology: Topology
    settings: Settings

    def plans(
        self,
        collective: str,
        root: int,
        rounds_once: bool,
        private_lengths: bool,
        algorithm: object,
    ) -> list[tuple[int, Plan]]:
        """Each plan, with the longest block that it is for."""
        settings = self.settings
        if algorithm is None:
            algorithm = (settings.algorithm or {}).get(collective)
        constraints = Constraints(algorithm, settings.protocol, settings.channels, rounds_once)
        rows = table(collective, self.topology, root, constraints)
        # With private lengths no rank knows what the others would choose, so length cannot count.
        rows = rows[-1:] if private_lengths else rows
        plans = []
        for length, best in rows:
            plan = bind(best.schedule, self.rank, best.protocol, best.slice_bytes, private_lengths)
            plans.append((length, plan))
            reach = "any longer" if len(plans) == len(rows) else f"up to {length} bytes"
            self.log(f"{collective}, blocks {reach}: {plan.name} on {best.channels} channel(s)")
        verdict = verify(rows[0][1].schedule)
        if not verdict.same_bits:
            warnings.warn(
                f"{rows[0][1].base.name} may give ranks different bits: "
                f"{verdict._values.disagreement}",
                stacklevel=3,
            )
        return plans

    def log(self, message: str) -> None:
        if not self.settings.debug:
            return
        import logging

        logger = logging.getLogger("plait")
        logger.setLevel(logging.DEBUG)
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())
        logger.debug('rank %d of "%s": %s', self.rank, self.name, message)
