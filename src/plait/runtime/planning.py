"""Answers the engine's first call of each kind with plans for every length."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field

from plait._util.garbage import no_collection
from plait.compiler import verify
from plait.compiler.plan import Plan, Precision
from plait.compiler.verifier import analyze
from plait.planner.candidates import Choice, Flat
from plait.planner.choice import table
from plait.planner.spec import Constraints, PlanKey
from plait.planner.targets.cpu import Cpu
from plait.planner.tuning import Timings
from plait.settings import Settings
from plait.topology import Topology


@dataclass(frozen=True)
class Planning:
    name: str
    rank: int
    topology: Topology
    settings: Settings
    tuning: Mapping[str, Timings] = field(default_factory=dict)

    def constraints(self, key: PlanKey) -> Constraints:
        if isinstance(key.algorithm, Choice):  # The tuner's, which wants the time and no result.
            return Constraints(*key.algorithm, key.rounding, key.is_alltoallv)
        settings = self.settings
        name = settings.algorithm_for(key.collective, key.is_alltoallv)
        allowed = (settings.precision or {}).get(key.collective, Precision.exact)
        return key.constraints(name, settings.protocol, settings.channels, allowed)

    def plans(self, key: PlanKey) -> list[tuple[int, Plan]]:
        """Each plan, with the longest block that it is for."""
        collective, constraints = key.collective, self.constraints(key)
        is_alltoallv, timings = constraints.is_alltoallv, self.tuning.get(collective)
        with no_collection():
            rows = table(collective, self.topology, key.root, constraints, Cpu(timings))
            plans = [(length, best.plan(self.rank, is_alltoallv)) for length, best in rows]
        for (length, best), (_, plan) in zip(rows, plans, strict=True):
            last = "any longer" if rows[1:] else "of any length"
            reach = last if length == rows[-1][0] else f"up to {length} bytes"
            channels = best.choice.channels
            self.log(f"{collective}, blocks {reach}: {plan.name} on {channels} channel(s)")
        if isinstance(first := rows[0][1], Flat) and not verify(first.schedule).same_bits:
            warnings.warn(
                f"{first.source.name} may give ranks different bits: "
                f"{analyze(first.schedule).values.disagreement}",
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
