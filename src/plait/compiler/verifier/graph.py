"""Check that a schedule is well formed, and pair up its sends, receives and loans."""

from collections import defaultdict, deque
from collections.abc import Iterator
from os.path import basename

from plait.errors import VerificationError
from plait.language.collectives import COLLECTIVES, Collective
from plait.language.places import INPUT, OUTPUT, SCRATCH, Place, name_range
from plait.language.schedule import Action, Back, Connection, Schedule, Site, Step, Wire
from plait.language.symmetry import Symmetric
from plait.language.tabulated import Tabulated

_MAX_SCRATCH = 1 << 47  # Beyond it, a place would have another rank's cell.
_ROTATING = [kind for kind in COLLECTIVES.values() if not kind.has_root]


def _check_contract(collective: Collective) -> None:
    """A contribution is known by its rank and block, so a rank can start with a block only once."""
    if type(collective) in (Tabulated, *COLLECTIVES.values()):
        return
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
        self.local: list[list[int]] = []  # The step before in the lane, and the dependencies.
        self.sends: dict[Connection, list[int]] = defaultdict(list)
        self.receives: dict[Connection, list[int]] = defaultdict(list)
        # By receiving step and the position of the source in it.
        self.senders: dict[int, dict[int, int]] = defaultdict(dict)
        self.borrower: dict[int, int] = {}  # By lend.
        self.reclaim: dict[int, int] = {}  # By lend.
        self.lend: dict[int, int] = {}  # By reclaim.
        self._positions: dict[Connection, list[int]] = defaultdict(list)  # Beside `receives`.
        self._has_loans = False

        # Rank 0's end of each connection stands for the far end of its mirror image. A circle of
        # waits among all ranks would so be one among rank 0's steps too.
        self.is_symmetric = isinstance(schedule, Symmetric)

        if self.is_symmetric and type(schedule.collective) not in _ROTATING:
            raise VerificationError(f"{schedule.collective} is not the same for all ranks")
        if len(schedule.lanes) != (1 if self.is_symmetric else schedule.collective.ranks):
            raise VerificationError(
                f"{schedule.name} has lanes for {len(schedule.lanes)} ranks, "
                f"but is a schedule of {schedule.collective}"
            )
        _check_contract(schedule.collective)
        for rank in range(len(schedule.lanes)):
            self._add_rank(rank)
        if self._has_loans:
            self._tie_loans()
        self._tie_messages()

    def error(
        self, fault: str, node: int, problem: str, chunk: Place | None = None, example: str = ""
    ) -> VerificationError:
        site, step = self.sites[node], self.steps[node]
        if chunk is None:
            chunk = next((o for o in (*step.sources, *step.targets) if isinstance(o, Place)), None)
        return VerificationError(
            f"{step.origin and step.origin + ': '}{self.schedule.name} is wrong at {site}: "
            f"{problem}\n  {self.describe(node)}{example and chr(10) + example}",
            fault,
            *site,
            None if chunk is None else str(chunk),
        )

    def describe(self, node: int) -> str:
        step = self.steps[node]
        return f"{self.sites[node]}: {step}" + (step.origin and f"  [{basename(step.origin)}]")

    def has_reply(self, node: int) -> bool:
        return self.steps[node].action is Action.LEND and len(self.steps[node].targets) == 2

    def pairs(self) -> set[tuple[int, int]]:
        """Each sender and receiver of a message, of which the schedule has an end."""
        pairs = {(sender, receiver) for sender, receiver, _ in self.sends}
        return pairs | {self._mirrored(*pair) for pair in pairs}

    def messages(self) -> Iterator[tuple[int, int]]:
        """Each as the step that sends it and the one that receives it."""
        for connection, sends in self.sends.items():
            yield from zip(sends, self.receives[connection], strict=True)

    def _add_rank(self, rank: int) -> None:
        lanes, first = self.schedule.lanes[rank], len(self.steps)
        starts = []
        for number, lane in enumerate(lanes):
            starts.append(len(self.steps))
            self.steps += lane
            self.sites += [Site(rank, number, index) for index in range(len(lane))]
        collective, attributes = self.schedule.collective, self.schedule.terms
        # A loader gives every rank buffers like the root's.
        like = collective.root if attributes and collective.has_root else rank
        sizes = collective.chunks(like, INPUT), collective.chunks(like, OUTPUT), _MAX_SCRATCH
        for node in range(first, len(self.steps)):
            step = self.steps[node]
            self._check_form(node, step)
            self._add_operands(node, step, rank, sizes)
            before = [node - 1] if self.sites[node].step else []
            for number, index in step.after:
                if not (0 <= number < len(lanes) and 0 <= index < len(lanes[number])):
                    problem = f"it waits for step {number}.{index}, which does not exist"
                    raise self.error("malformed", node, problem)
                before.append(starts[number] + index)
            self.local.append(before)

    def _check_form(self, node: int, step: Step) -> None:
        if step.chunks != 1 and not self._may_have_several(step):
            raise self.error("malformed", node, f"a step cannot move {step.chunks} chunks here")
        sources, targets = step.sources, step.targets
        if step.action is Action.MOVE:
            fits = bool(sources) == bool(targets)
        else:
            self._has_loans = True
            kinds: list[type] = [type(operand) for operand in (*sources, *targets)]
            lends = step.action is Action.LEND
            usual = [Place, Wire] if lends else [Wire]
            fits = len(sources) == 1 and kinds in (usual, [*usual, Place])
            fits &= not self.schedule.terms
        if not fits:
            raise self.error("malformed", node, "the step has the wrong kinds of operand")
        # An operand's kind is quicker to compare than the operand.
        if len(targets) > 2 or (len(targets) == 2 and type(targets[0]) is type(targets[1])):
            fits = len(set(targets)) == len(targets)
        if len(sources) > 2 or (len(sources) == 2 and type(sources[0]) is type(sources[1])):
            wires = [source for source in sources if isinstance(source, Wire)]
            fits &= len(set(wires)) == len(wires)
        if not fits:
            raise self.error("malformed", node, "the step names a connection or a target twice")

    def _may_have_several(self, step: Step) -> bool:
        if step.chunks < 1 or self.is_symmetric or step.action is not Action.MOVE:
            return False
        is_plain = bool(step.sources) and not any(isinstance(each, Back) for each in step.targets)
        return is_plain or bool(self.schedule.terms)

    def _add_operands(self, node: int, step: Step, rank: int, sizes: tuple[int, ...]) -> None:
        attributes, sources = self.schedule.terms, len(step.sources)
        for position, operand in enumerate(step.sources + step.targets):
            if isinstance(operand, Place):
                buffer, first = operand
                if first < 0 or first + step.chunks > sizes[buffer]:
                    problem = f"the rank has no {name_range(operand, step.chunks)}"
                    if buffer is not SCRATCH:
                        problem += f": that buffer has {sizes[buffer]} chunks"
                    raise self.error("malformed", node, problem, operand)
                if (
                    buffer is INPUT
                    and position >= sources
                    and (not attributes or attributes.out_of_place)
                ):
                    remedy = (
                        "Copy it first, or be in place" if attributes else "Use OUTPUT or SCRATCH"
                    )
                    problem = f"it overwrites {operand}, which is the caller's"
                    mode = " in a call that is out of place" if attributes else ""
                    problem += f"{mode}. {remedy}"
                    raise self.error("input", node, problem, operand)
                continue
            peer, channel = operand.peer, operand.channel
            if not 0 <= peer < self.schedule.collective.ranks or peer == rank:
                raise self.error("malformed", node, f"rank {peer} is not a peer")
            if channel < 0:
                raise self.error("malformed", node, f"there is no channel {channel}")
            if isinstance(operand, Back):
                self._has_loans = True
                if position < sources or Wire(peer, channel) not in step.sources:
                    raise self.error("malformed", node, "it writes back to a loan it does not read")
            elif position >= sources:
                self.sends[rank, peer, channel].append(node)
            elif step.action is Action.MOVE:
                connection = (*self._mirrored(peer, rank), channel)
                self.receives[connection].append(node)
                self._positions[connection].append(position)

    def _mirrored(self, sender: int, receiver: int) -> tuple[int, int]:
        """In a symmetric schedule, the same pair with rank 0 at its other end."""
        if not self.is_symmetric:
            return sender, receiver
        ranks = self.schedule.collective.ranks
        return -receiver % ranks, -sender % ranks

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
        connections = sorted({*self.sends, *self.receives})
        for connection in connections:
            _, receiver, channel = connection
            source = self._mirrored(*connection[:2])[0]
            self._check_owner(self.sends[connection], receiver, channel)
            self._check_owner(self.receives[connection], source, channel)
        steps = self.steps
        for connection in connections:
            _, receiver, channel = connection
            source = self._mirrored(*connection[:2])[0]
            sends, receives = self.sends[connection], self.receives[connection]
            if len(receives) > len(sends):
                problem = f"it waits for a message that rank {source} never sends"
                raise self.error("deadlock", receives[len(sends)], problem)
            if len(sends) > len(receives):
                problem = f"rank {receiver} never receives this message"
                raise self.error("malformed", sends[len(receives)], problem)
            for send, receive, at in zip(sends, receives, self._positions[connection], strict=True):
                self.senders[receive][at] = send
                if steps[send].chunks != steps[receive].chunks:
                    problem = f"it expects another number of chunks than\n  {self.describe(send)}"
                    raise self.error("malformed", receive, problem)
                if not self._has_loans:
                    continue
                if steps[send].action is Action.LEND:
                    self.borrower[send] = receive
                if self.has_reply(send) != (Back(source, channel) in steps[receive].targets):
                    problem = f"it disagrees about a reply with {self.describe(send)}"
                    raise self.error("malformed", receive, problem)

    def _check_owner(self, users: list[int], peer: int, channel: int) -> None:
        """They are in the order of their lanes."""
        if users and (lane := self.sites[users[0]].lane) != self.sites[users[-1]].lane:
            node = next(user for user in users if self.sites[user].lane != lane)
            problem = (
                f"lane {lane} uses the same connection with {Wire(peer, channel)}, "
                f"so their messages may swap\n  {self.describe(users[0])}"
            )
            raise self.error("race", node, problem)
