"""A plain interpreter of schedules, which shares no code with the verifier.

It runs steps one at a time in a random order, on bags of contributions. Every step carries the set
of all steps that must have come before it, so a race shows in any order.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

from plait.language.places import INPUT, OUTPUT, SCRATCH, Place
from plait.language.schedule import CAPACITY, Action, Back, Wire


class Wrong(Exception):
    pass


def require(holds, problem):
    if not holds:
        raise Wrong(problem)


def chunks_of(first, step):
    return [Place(first.buffer, first.position + k) for k in range(step.chunks)]


@dataclass
class Message:
    value: list  # For each chunk: the piece, which stands for a length, and a bag of ranks.
    past: frozenset
    wants_reply: bool = False
    received: bool = False
    reply: tuple | None = None
    reclaimed: bool = False

    def takes_room(self):
        return not self.received or (self.wants_reply and not self.reclaimed)


class Machine:
    def __init__(self, schedule):
        self.schedule, self.collective = schedule, schedule.collective
        self.memory = {}
        self.touches = defaultdict(list)  # By chunk: [the step that ends the use, whether it wrote]
        self.messages = defaultdict(list)
        self.loans = defaultdict(list)
        self.owners = {}
        self.past = {}  # By finished step, itself included.

    def run(self, rng):
        todo = {
            (rank, number): 0
            for rank, lanes in enumerate(self.schedule.lanes)
            for number, lane in enumerate(lanes)
            if lane
        }
        while todo:
            ready = [lane for lane, index in todo.items() if self.can_run((*lane, index))]
            require(ready, "deadlock")
            lane = rng.choice(ready)
            self.execute((*lane, todo[lane]))
            todo[lane] += 1
            if todo[lane] == len(self.schedule.lanes[lane[0]][lane[1]]):
                del todo[lane]
        require(all(m.received for queue in self.messages.values() for m in queue), "unreceived")
        require(not any(self.loans.values()), "unreclaimed")
        for rank in range(self.collective.ranks):
            for position in range(self.collective.chunks(rank, OUTPUT)):
                piece = self.piece(rank, Place(OUTPUT, position))
                wanted = (piece, Counter(self.collective.contributors(piece[0])))
                require(self.memory.get((rank, Place(OUTPUT, position))) == wanted, "result")

    def step(self, site):
        return self.schedule.lanes[site[0]][site[1]][site[2]]

    def piece(self, rank, place):
        blocks = self.collective.blocks(rank, place.buffer)
        position, part = divmod(place.position, self.collective.parts)
        require(0 <= position < len(blocks), "no such chunk")
        return blocks[position], part

    def next_message(self, rank, wire):
        queue = self.messages[wire.peer, rank, wire.channel]
        return next((message for message in queue if not message.received), None)

    def can_run(self, site):
        rank, step = site[0], self.step(site)
        if any((rank, *other) not in self.past for other in step.after):
            return False
        if step.action is Action.RECLAIM:
            loans = self.loans[site[:2], step.sources[0]]
            return bool(loans) and loans[0][0].received
        for target in step.targets:
            if isinstance(target, Wire):
                queue = self.messages[rank, target.peer, target.channel]
                if len(queue) >= CAPACITY and queue[-CAPACITY].takes_room():
                    return False
        return all(self.next_message(rank, s) for s in step.sources if isinstance(s, Wire))

    def execute(self, site):
        rank, lane, index = site
        step = self.step(site)
        before = [(rank, *other) for other in step.after] + [(rank, lane, index - 1)] * (index > 0)
        past = frozenset([site]).union(*(self.past[other] for other in before))
        is_plain = step.action is Action.MOVE and not any(type(t) is Back for t in step.targets)
        require(step.chunks == 1 or (step.chunks > 1 and is_plain and step.sources), "chunks")
        if step.action is Action.RECLAIM:
            self.past[site] = self.reclaim(site, past)
            return
        require(bool(step.sources) == bool(step.targets), "operands")
        require(len(set(step.targets)) == len(step.targets), "a target twice")
        wires = [source for source in step.sources if isinstance(source, Wire)]
        require(len(set(wires)) == len(wires), "a connection twice")
        taken = {wire: self.next_message(rank, wire) for wire in wires}
        past = self.past[site] = past.union(*(message.past for message in taken.values()))
        if not step.sources:
            return

        uses = []
        values = [
            taken[source].value
            if source in taken
            else [self.read(site, place, uses) for place in chunks_of(source, step)]
            for source in step.sources
        ]
        require(all(len(each) == step.chunks for each in values), "numbers of chunks differ")
        value = []
        for operands in zip(*values, strict=True):
            require(len({piece for piece, _ in operands}) == 1, "lengths differ")
            value.append((operands[0][0], sum((bag for _, bag in operands), Counter())))
        for target in step.targets:
            if isinstance(target, Place):
                for source in step.sources:
                    is_shifted = isinstance(source, Place) and source != target
                    shared = is_shifted and set(chunks_of(source, step)) & set(
                        chunks_of(target, step)
                    )
                    require(not shared, "overlap")
                for place, each in zip(chunks_of(target, step), value, strict=True):
                    self.touch(site, place, True, uses)
                    if step.action is Action.MOVE:
                        self.write(rank, place, each)
            elif isinstance(target, Back):
                wire = Wire(target.peer, target.channel)
                require(wire in taken and taken[wire].wants_reply, "no loan to write back to")
                taken[wire].reply = (value, past)
            else:
                require(target.peer != rank, "a message to itself")
                self.claim(site, "send", target)
                message = Message(value, past, step.action is Action.LEND and len(step.targets) > 1)
                self.messages[rank, target.peer, target.channel].append(message)
        for wire, message in taken.items():
            self.claim(site, "receive", wire)
            require(message.wants_reply == (message.reply is not None), "no reply")
            message.received = True
        if step.action is Action.LEND:
            for use in uses:
                use[0] = None  # In use until the reclaim.
            self.loans[site[:2], step.targets[0]].append((message, step, uses))

    def reclaim(self, site, past):
        step = self.step(site)
        message, lend, uses = self.loans[site[:2], step.sources[0]].pop(0)
        require(lend.targets[1:] == step.targets, "another place for the reply")
        message.reclaimed = True
        for use in uses:
            use[0] = site
        if not message.reply:
            return past
        self.write(site[0], step.targets[0], message.reply[0][0])
        return past | message.reply[1]

    def claim(self, site, end, wire):
        require(self.owners.setdefault((site[0], end, wire), site[1]) == site[1], "two lanes")

    def touch(self, site, place, writes, uses):
        for ender, wrote in self.touches[site[0], place]:
            require(not (wrote or writes) or ender in self.past[site], "race")
        uses.append([site, writes])
        self.touches[site[0], place].append(uses[-1])

    def read(self, site, place, uses):
        self.touch(site, place, False, uses)
        if place.buffer is INPUT:
            return self.piece(site[0], place), Counter([site[0]])
        require((site[0], place) in self.memory, "unwritten")
        return self.memory[site[0], place]

    def write(self, rank, place, value):
        require(place.buffer is not INPUT, "input")
        require(place.buffer is SCRATCH or self.piece(rank, place) == value[0], "lengths differ")
        self.memory[rank, place] = value


def fault_of(schedule, rng):
    """What is wrong with the schedule, or None."""
    try:
        Machine(schedule).run(rng)
    except Wrong as wrong:
        return str(wrong)
    return None
