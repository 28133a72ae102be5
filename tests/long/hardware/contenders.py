"""What the speed stage times at one size: the candidates, the baseline and the two floors."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
import triton

from tests.long.hardware import cases

RUNNERS_UP = 3
HOPELESS = 8  # A candidate that is predicted to take so many times the first's time is not tried.


class Contender(NamedTuple):
    kind: str  # "choice", "runner-up", "channels", "baseline" or "floor".
    name: str
    steps: list
    facts: dict  # Columns of the CSV file.


def candidates_to_time(case, multiprocessors):
    """The choice, the next few, the best in each protocol, and the choice on other channels."""
    ranked = cases.candidates_of(case, multiprocessors)
    (choice, predicted), protocols, candidates = ranked[0], set(), []
    for place, (candidate, seconds) in enumerate(ranked):
        is_near = place <= RUNNERS_UP or candidate.protocol not in protocols
        if is_near and seconds <= HOPELESS * predicted:
            candidates.append(("runner-up" if place else "choice", candidate))
        protocols.add(candidate.protocol)
    channels = choice.channels(case.longest)
    for count in sorted({max(channels // 2, 1), min(2 * channels, choice.max_channels)}):
        if count != channels:
            candidates.append(("channels", _on_channels(choice, count)))
    return candidates


@cache
def _on_channels(candidate, count):
    return replace(candidate, forced_channels=count)


@cache
def _without_links(candidate):
    """One GPU has no links, so this is the prediction that its times can correct."""
    links = tuple(link._replace(latency=0.0, bandwidth=1e18) for link in candidate.topology.links)
    return replace(candidate, topology=replace(candidate.topology, links=links))


def plait_contenders(group, case, calls):
    for kind, candidate in candidates_to_time(case, group.streams.multiprocessors):
        facts = {
            "algorithm": candidate.schedule.name,
            "protocol": candidate.protocol.name,
            "channels": candidate.channels(case.longest),
            "lanes": candidate.lanes,
            "predicted_us": round(candidate.time(case.longest) * 1e6, 2),
            "predicted_without_links_us": round(
                _without_links(candidate).time(case.longest) * 1e6, 2
            ),
        }
        steps = [group.step(case, candidate, arrays) for arrays in calls]
        yield Contender(kind, cases.describe_candidate(candidate, case.longest), steps, facts)


def baseline_contenders(baselines, case, calls):
    for each in baselines:
        if case.longest <= each.kernel.longest:
            steps = [each.step(case.longest, arrays) for arrays in calls]
            facts = {"channels": each.blocks(case.longest), "lanes": 1}
            yield Contender("baseline", str(each.kernel), steps, facts)


@triton.jit
def _empty(unused):
    pass


def floors(group, calls):
    """No collective beats an empty kernel, or a copy that reads and writes as much as it must."""
    empty = group.kernels[0].helper(_empty)
    yield Contender("floor", "empty", [lambda rank: empty(1, 1, 0)] * len(calls), {})
    yield Contender("floor", "copy", [_copy(arrays) for arrays in calls], {})


def _copy(arrays):
    """It has the whole GPU. `copy_` would be no kernel, and in a graph starts more slowly."""
    words = [sum(len(each.data) for each in own) // 8 for own in arrays.guarded]
    device = arrays.guarded[0][0].data.device
    halves = [torch.empty(2, count, dtype=torch.int32, device=device).random_() for count in words]
    return lambda rank: torch.bitwise_not(halves[rank][0], out=halves[rank][1])
