"""Answers the engine's first call of each kind with plans for every length."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from plait.compiler.plan import Plan, Precision
from plait.planner.candidates import Choice
from plait.planner.plans import plans_for
from plait.planner.spec import Constraints, PlanKey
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

    @property
    def threads(self) -> int:
        """The most that a rank may use."""
        return min(self.settings.threads, self.topology.cores_per_rank)

    def constraints(self, key: PlanKey) -> Constraints:
        if isinstance(key.algorithm, Choice):  # The tuner's, which wants the time and no result.
            fixed = Constraints(*key.algorithm[:3], key.rounding, key.is_alltoallv)
            return replace(fixed, threads=key.algorithm.threads, forces_threads=True)
        settings = self.settings
        name = settings.algorithm_for(key.collective, key.is_alltoallv)
        allowed = (settings.precision or {}).get(key.collective, Precision.exact)
        return key.constraints(name, settings.protocol, settings.channels, allowed, self.threads)

    def plans(self, key: PlanKey) -> list[tuple[int, Plan]]:
        """Each plan, with the longest block that it is for."""
        collective, constraints = key.collective, self.constraints(key)
        timings = self.tuning.get(collective)
        rows, warning = plans_for(
            collective, self.topology, key.root, self.rank, constraints, timings
        )
        for length, choice, plan in rows if self.settings.debug else ():
            last = "any longer" if rows[1:] else "of any length"
            reach = last if length == rows[-1].length else f"up to {length} bytes"
            means = f"{choice.channels} channel(s)"
            if choice.threads > 1:
                means += f" and {choice.threads} threads"
            self.log(f"{collective}, blocks {reach}: {plan.name} on {means}")
        if warning:
            warnings.warn(warning, stacklevel=3)
        return [(length, plan) for length, _, plan in rows]

    def log(self, message: str) -> None:
        if not self.settings.debug:
            return
        import logging

        logger = logging.getLogger("plait")
        logger.setLevel(logging.DEBUG)
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())
        logger.debug('rank %d of "%s": %s', self.rank, self.name, message)
