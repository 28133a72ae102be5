"""Check that a schedule is well formed, and pair up its sends, receives and loans."""

from collections import defaultdict, deque

from plait.errors import VerificationError
from plait.language.collectives import Collective
from plait.language.places import INPUT, SCRATCH, Place
from plait.language.schedule import Action, Back, Connection, Schedule, Site, Step, Wire


def _check_contract(collective: Collective) -> None:
    """A contribution is known by its rank and block, so a rank can start with a block only once."""
    started: set[int] = set()
    for rank in range(collective.ranks):
        blocks = collective.input_blocks(rank)
        if len(set(blocks)) < len(blocks) or not all(0 <= block < 1 << 32 for block in blocks):
            problem = f"rank {rank}'s input blocks must be distinct numbers from 0, not {blocks}"
            raise VerificationError(f"{collective} is no contract: {problem}", rank=rank)
        started.update(blocks)
    for rank in range(collective.ranks):
        if unknown := set(collective.output_blocks(rank)) - started:
            problem = f"rank {rank} ends with block {min(unknown)}, which no rank starts with"
            raise VerificationError(f"{collective} is no contract: {problem}", rank=rank)


class Graph:
    """A schedule's steps, numbered in the order of `Schedule.steps`, and the ties between them."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.sites: list[Site] = []
        self.steps: list[Step] = []
        for site, step in schedule.steps():
            self.sites.append(site)
            self.steps.append(step)
        self.local: list[list[int]] = []  # The step before in the lane, and the dependencies.
        self.sends: dict[Connection, list[int]] = defaultdict(list)
        self.receives: dict[Connection, list[int]] = defaultdict(list)
        self.sender: dict[tuple[int, Wire], int] = {}  # By receiving step and its source.
        self.borrower: dict[int, int] = {}  # By lend.
        self.reclaim: dict[int, int] = {}  # By lend.
        self.lend: dict[int, int] = {}  # By reclaim.

        if len(schedule.lanes) != schedule.collective.ranks:
            raise VerificationError(
                f"{schedule.name} has lanes for {len(schedule.lanes)} ranks, "
                f"but is a schedule of {schedule.collective}"
            )
        _check_contract(schedule.collective)
        for node in range(len(self.steps)):
            self._check_form(node)
            self._check_operands(node)
        self._tie_locally()
        self._tie_loans()
        self._tie_messages()

    def error(
        self, fault: str, node: int, problem: str, chunk: Place | None = None
    ) -> VerificationError:
        site, step = self.sites[node], self.steps[node]
        if chunk is None:
            chunk = next((o for o in (*step.sources, *step.targets) if isinstance(o, Place)), None)
        return VerificationError(
            f"{self.schedule.name} is wrong at {site}: {problem}\n  {self.describe(node)}",
            fault,
            *site,
            None if chunk is None else str(chunk),
        )

    def describe(self, node: int) -> str:
        return f"{self.sites[node]}: {self.steps[node]}"

    def has_reply(self, node: int) -> bool:
        return self.steps[node].action is Action.LEND and len(self.steps[node].targets) == 2

    def _check_form(self, node: int) -> None:
        step = self.steps[node]
        sources: list[type] = [type(source) for source in step.sources]
        targets = [type(target) for target in step.targets]
        if step.action is Action.LEND:
            fits = sources == [Place] and targets in ([Wire], [Wire, Place])
        elif step.action is Action.RECLAIM:
            fits = sources == [Wire] and targets in ([], [Place])
        else:
            fits = bool(sources) == bool(targets) and Back not in sources
        if not fits:
            raise self.error("malformed", node, "the step has the wrong kinds of operand")
        wires = [source for source in step.sources if isinstance(source, Wire)]
        if len(set(wires)) < len(wires) or len(set(step.targets)) < len(step.targets):
            raise self.error("malformed", node, "the step names a connection or a target twice")
        for target in step.targets:
            if isinstance(target, Back) and Wire(target.peer, target.channel) not in wires:
                raise self.error("malformed", node, "it writes back to a loan it does not read")

    def _check_operands(self, node: int) -> None:
        step, rank = self.steps[node], self.sites[node].rank
        collective = self.schedule.collective
        for operand in (*step.sources, *step.targets):
            if isinstance(operand, Place):
                buffer, position = operand
                if position < 0 or (
                    buffer is not SCRATCH and position >= collective.chunks(rank, buffer)
                ):
                    raise self.error("malformed", node, f"the rank has no {operand}", operand)
            elif not 0 <= operand.peer < collective.ranks or operand.peer == rank:
                raise self.error("malformed", node, f"rank {operand.peer} is not a peer")
            elif operand.channel < 0:
                raise self.error("malformed", node, f"there is no channel {operand.channel}")
        for target in step.targets:
            if isinstance(target, Place) and target.buffer is INPUT:
                problem = f"it overwrites {target}, which is the caller's. Use OUTPUT or SCRATCH"
                raise self.error("input", node, problem, target)

    def _tie_locally(self) -> None:
        nodes = {site: node for node, site in enumerate(self.sites)}
        for node, (site, step) in enumerate(zip(self.sites, self.steps, strict=True)):
            before = [node - 1] if site.step else []
            for lane, index in step.after:
                other = nodes.get(Site(site.rank, lane, index))
                if other is None:
                    problem = f"it waits for step {lane}.{index}, which does not exist"
                    raise self.error("malformed", node, problem)
                before.append(other)
            self.local.append(before)

    def _tie_loans(self) -> None:
        open_loans: dict[tuple[int, int, object], deque[int]] = defaultdict(deque)
        for node, ((rank, lane, _), step) in enumerate(zip(self.sites, self.steps, strict=True)):
            if step.action is Action.LEND:
                open_loans[rank, lane, step.targets[0]].append(node)
            elif step.action is Action.RECLAIM:
                loans = open_loans[rank, lane, step.sources[0]]
                if not loans:
                    raise self.error("malformed", node, "its lane has no such loan to reclaim")
                lend = loans.popleft()
                if self.steps[lend].targets[1:] != step.targets:
                    raise self.error("malformed", node, "its loan has another place for the reply")
                self.lend[node], self.reclaim[lend] = lend, node
        for loans in open_loans.values():
            if loans:
                raise self.error("malformed", loans[0], "the loan is never reclaimed")

    def _tie_messages(self) -> None:
        for node, (site, step) in enumerate(zip(self.sites, self.steps, strict=True)):
            if step.action is Action.RECLAIM:
                continue
            for wire in step.sources:
                if isinstance(wire, Wire):
                    self._join(self.receives[wire.peer, site.rank, wire.channel], node, wire)
            for target in step.targets:
                if isinstance(target, Wire):
                    self._join(self.sends[site.rank, target.peer, target.channel], node, target)

        for connection in sorted({*self.sends, *self.receives}):
            source, receiver, channel = connection
            sends, receives = self.sends[connection], self.receives[connection]
            if len(receives) > len(sends):
                problem = f"it waits for a message that rank {source} never sends"
                raise self.error("deadlock", receives[len(sends)], problem)
            if len(sends) > len(receives):
                problem = f"rank {receiver} never receives this message"
                raise self.error("malformed", sends[len(receives)], problem)
            for send, receive in zip(sends, receives, strict=True):
                self.sender[receive, Wire(source, channel)] = send
                if self.steps[send].action is Action.LEND:
                    self.borrower[send] = receive
                if self.has_reply(send) != (Back(source, channel) in self.steps[receive].targets):
                    problem = f"it disagrees about a reply with {self.describe(send)}"
                    raise self.error("malformed", receive, problem)

    def _join(self, users: list[int], node: int, wire: Wire) -> None:
        if users and self.sites[users[0]].lane != self.sites[node].lane:
            problem = (
                f"lane {self.sites[users[0]].lane} uses the same connection with {wire}, "
                "so their messages may swap"
            )
            raise self.error("race", node, problem)
        users.append(node)
