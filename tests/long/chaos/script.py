"""What a seed decides: the ranks, their hosts and settings, and the faults."""

import math
import random
from dataclasses import dataclass, field

from tests.support import job

# Each layout's share of the rounds. Loading libfabric costs as much as a whole round of the others.
LAYOUTS = {"shm": 5, "tcp": 4, "mixed": 4, "fabric": 1, "hosts": 6}
KINDS = {"kill": 5, "exit": 2, "stop": 5, "sleep": 1, "gil": 1, "mismatch": 2, "cut": 20}
DEATHS = ("kill", "exit")
FOR_GOOD = math.inf
CALLS_IN_A_PASS = 12

# Times are in seconds on an idle machine. A round multiplies them all by its pace.
DEADLINE = 45.0
HEARTBEAT = 1.0
BRIEF = (0.02, 0.25)
BORDERLINE = (0.7 * HEARTBEAT, 1.7 * HEARTBEAT)
# From the moment to the strike: up to about as long as that step takes.
DELAYS = {"init": (5e-4, 3e-2), "call": (1e-5, 3e-3), "shrink": (2e-4, 3e-2)}


@dataclass(frozen=True)
class Fault:
    """It strikes `delay` after `victim` begins `init`, its first `shrink` or its call `number`.

    A cut unplugs the victim's whole host. A rank that is stopped for good and `wakes` does so once
    the others have settled, and must not then start a job of its own.
    """

    kind: str
    victim: int
    moment: str = "call"
    number: int = 0
    delay: float = 1e-4
    length: float = FOR_GOOD
    wakes: bool = False

    @property
    def silences(self):
        return self.kind in ("stop", "cut")

    @property
    def is_brief(self):
        return self.length <= BRIEF[1]

    @property
    def forces_a_shrink(self):
        return self.length == FOR_GOOD and self.moment == "call"

    @property
    def name(self):
        if self.length == FOR_GOOD:
            return self.kind + " for good" * self.silences + ", then woken" * self.wakes
        return f"{self.kind}, {'brief' if self.is_brief else 'about a heartbeat timeout'}"


@dataclass(frozen=True)
class Script:
    seed: int
    layout: str
    hosts: tuple[int, ...]  # Each rank's, where the layout has several.
    faults: tuple[Fault, ...]
    settings: dict[str, str] = field(default_factory=dict)
    deadline: float = DEADLINE  # From the last strike or healing.
    min_heartbeat: float = HEARTBEAT

    @property
    def size(self):
        return len(self.hosts)

    @property
    def needs_timeout(self):
        """Nothing else ends a wait for a frozen neighbour, or for a rank that never joined."""
        return any(
            fault.length == FOR_GOOD and (fault.silences or fault.moment == "init")
            for fault in self.faults
        )

    @property
    def timeout(self):
        return 3.0 if self.needs_timeout else 20.0

    @property
    def heartbeat(self):
        """TCP and ARP may need seconds to get over the briefest cut."""
        silences = [fault for fault in self.faults if fault.silences]
        cuts = any(fault.kind == "cut" for fault in silences)
        are_brief = all(fault.is_brief for fault in silences)
        return max(self.min_heartbeat, 6 * HEARTBEAT if cuts and are_brief else HEARTBEAT)

    def environment(self, rank, pace):
        layout = {"shm": job.SHM, "tcp": job.TCP, "fabric": job.FABRIC}.get(self.layout, {})
        return {
            **layout,
            **self.settings,
            "RANK": str(rank),
            "WORLD_SIZE": str(self.size),
            "PLAIT_HOST_ID": str(self.hosts[rank]),
            "PLAIT_TIMEOUT": str(self.timeout * pace),
            "PLAIT_HEARTBEAT_TIMEOUT": str(self.heartbeat * pace),
            "PLAIT_TUNING": "off",
        }


def write(seed):
    dice = random.Random(seed)
    layout = _weighted(dice, LAYOUTS)
    size = dice.randint(3 if layout == "mixed" else 2, 6)
    hosts = [0] * size
    while layout in ("mixed", "hosts") and len(set(hosts)) == 1:
        hosts = [dice.randrange(dice.choice([2, 3])) for _ in hosts]
    faults = []
    for victim in dice.sample(range(size), min(dice.randint(1, 3), size)):
        faults.append(_fault(dice, victim, layout, faults))
    settings = {}
    if dice.random() < 0.3:
        settings["PLAIT_PROTOCOL"] = dice.choice(["ll", "ll128", "simple"])
    if dice.random() < 0.3:
        settings["PLAIT_CHANNELS"] = dice.choice("123")
    return Script(seed, layout, tuple(hosts), tuple(faults), settings)


def _fault(dice, victim, layout, earlier):
    # Two mismatches could cancel out, and two cuts could add up to one that neither's length shows.
    barred = {"mismatch", "cut"} & {fault.kind for fault in earlier}
    if layout != "hosts":
        barred.add("cut")
    kind = _weighted(dice, {kind: share for kind, share in KINDS.items() if kind not in barred})
    shrinks = any(fault.forces_a_shrink for fault in earlier)
    moment = _weighted(dice, {"init": 1, "call": 7, "shrink": 10 * shrinks})
    if kind == "mismatch":
        moment = "call"
    length = FOR_GOOD
    if kind not in (*DEATHS, "mismatch"):
        lengths = [dice.uniform(*BRIEF), dice.uniform(*BORDERLINE)]
        length = dice.choice(lengths + [FOR_GOOD] * 2 * (kind in ("stop", "cut")))
    return Fault(
        kind,
        victim,
        moment,
        dice.randrange(2 * CALLS_IN_A_PASS) if moment == "call" else 0,
        round(math.exp(dice.uniform(*map(math.log, DELAYS[moment]))), 6),
        round(length, 3),
        kind == "stop" and length == FOR_GOOD and dice.random() < 0.6,
    )


def _weighted(dice, shares):
    return dice.choices(list(shares), list(shares.values()))[0]
