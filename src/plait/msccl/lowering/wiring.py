"""Choose the channels that a program leaves open, and check the lanes that it names."""

import math
from collections import Counter, defaultdict

from plait._util.union_find import Partition
from plait.errors import VerificationError
from plait.language.cells import Cells
from plait.language.program import ANY, Operation

End = tuple[int, int, int, bool]  # rank, peer, channel, whether the rank sends
_Lane = tuple[int, int]  # rank, and the program's number for it
_Hop = tuple[int, tuple[int, int, int]]  # An operation's number; its sender, receiver and depth.


def least_spread(operations: list[Operation], steps: int, peers: int) -> int:
    """How many channels the messages need, if a lane takes `steps` and a channel `peers`."""
    messages = Counter([(op.sources[-1].rank, op.target.rank) for op in operations])
    pairs = [pair for pair in messages if pair[0] != pair[1]]
    busiest = max((messages[pair] for pair in pairs), default=0)
    widest = max(
        (n for ranks in zip(*pairs, strict=True) for n in Counter(ranks).values()), default=1
    )
    # Flows do not divide evenly, and a second attempt would double the time.
    return max(
        1 if busiest < steps else math.ceil(1.25 * busiest / steps), math.ceil(widest / peers)
    )


class Flows:
    """A *flow* is a chunk on its way from rank to rank. Its steps fuse on one channel.

    Only messages whose channel may be chosen, and that have no named lane, are in flows.
    """

    def __init__(self, operations: list[Operation], cells: Cells, keeps_channels: bool) -> None:
        self._operations = operations
        flows: list[list[_Hop]] = []
        flow_at: dict[int, tuple[list[_Hop], int]] = {}
        for number, (sources, target, channel, _, send_lane, receive_lane, _) in enumerate(
            operations
        ):
            source = sources[-1]
            known = flow_at.get(cells[source.rank][source.place.buffer] + source.place.position)
            flow, depth = known or ([], 0)
            if source.rank != target.rank:
                depth += 1
                if (channel == ANY or not keeps_channels) and send_lane == receive_lane == ANY:
                    if not flow:
                        flows.append(flow)
                    flow.append((number, (source.rank, target.rank, depth)))
            flow_at[cells[target.rank][target.place.buffer] + target.place.position] = flow, depth
        self._flows = flows

    def abreast(self) -> int:
        """The most that go from one rank to another at once. On one channel they cannot fuse."""
        longer = (flow for flow in self._flows if flow[-1][1][2] > flow[0][1][2])
        return max(Counter([way for flow in longer for _, way in flow]).values(), default=1)

    def spread(self, channels: int) -> list[Operation]:
        """The operations, with the flows dealt among so many times the channels that they name."""
        chosen = list(self._operations)
        if channels == 1:
            return chosen
        named = 1 + max(0, *(operation.channel for operation in chosen))
        taken: list[set[tuple[int, ...]]] = [set() for _ in range(channels)]
        loads: list[Counter[tuple[int, ...]]] = [Counter() for _ in range(channels)]
        for flow in self._flows:
            ways = [way for _, way in flow]
            pairs = [way[:2] for way in ways]
            # Ties go round, so that a rank with many peers has few on each channel.
            choices = [(sum(pairs[0]) + k) % channels for k in range(channels)]
            choices = [k for k in choices if taken[k].isdisjoint(ways)] or choices
            choice = min(choices, key=lambda k: sum([loads[k].get(pair, 0) for pair in pairs]))
            taken[choice].update(ways)
            loads[choice].update(pairs)
            for number, _ in flow:
                old = chosen[number]
                chosen[number] = old.on_channel(max(old.channel, 0) + named * choice)
        return chosen


def place_lanes(name: str, operations: list[Operation]) -> tuple[list[Operation], dict[End, int]]:
    """The operations with a channel for each named lane, and the ends that those lanes own.

    Lanes that exchange messages must share their channel. Where the program names none for them,
    they get the first on which their connections are free.
    """
    named = {
        number: lanes
        for number, op in enumerate(operations)
        if (op.send_lane != ANY or op.receive_lane != ANY) and (lanes := _named_ends(op))
    }
    tied = Partition[_Lane]()
    for ends in named.values():
        tied.join(ends[0][0], ends[-1][0])
    groups: dict[_Lane, list[int]] = defaultdict(list)
    for number, ends in named.items():
        groups[tied.leader(ends[0][0])].append(number)

    placed, claims = list(operations), _Claims(name)
    # Those that are bound to a channel choose first.
    for group in sorted(groups.values(), key=lambda g: all(operations[n].channel < 0 for n in g)):
        channel = next((operations[n].channel for n in group if operations[n].channel >= 0), 0)
        if all(operations[n].channel < 0 for n in group):
            wanted = {(lane[0], peer, sends) for n in group for lane, peer, sends in named[n]}
            while any(
                (rank, peer, channel, sends) in claims.owners for rank, peer, sends in wanted
            ):
                channel += 1
        for number in group:
            if operations[number].channel < 0:
                placed[number] = operations[number].on_channel(channel)
            for lane, peer, sends in named[number]:
                claims.add(lane, peer, sends, placed[number])
    return placed, claims.owners


def _named_ends(operation: Operation) -> list[tuple[_Lane, int, bool]]:
    sender, receiver = operation.sources[-1].rank, operation.target.rank
    ends = (
        ((sender, operation.send_lane), receiver, True),
        ((receiver, operation.receive_lane), sender, False),
    )
    return [end for end in ends if end[0][1] != ANY and sender != receiver]


class _Claims:
    def __init__(self, name: str) -> None:
        self._name = name
        self.owners: dict[End, int] = {}
        self._first: dict[object, tuple[int, Operation]] = {}

    def add(self, lane: _Lane, peer: int, sends: bool, operation: Operation) -> None:
        (rank, number), channel = lane, operation.channel
        verb = "sends to" if sends else "receives from"
        block = f"thread block {number} of rank {rank}"
        end = rank, peer, channel, sends
        self.owners.setdefault(end, number)
        for key, value, fault, problem in (
            ((lane, verb), peer, "malformed", f"{block} {verb} both rank {{}} and rank {peer}"),
            (lane, channel, "malformed", f"{block} uses both channel {{}} and channel {channel}"),
            (
                end,
                number,
                "race",
                f"{block} {verb} rank {peer} on channel {channel}, and so does thread block {{}}, "
                "so their messages may swap",
            ),
        ):
            earlier, other = self._first.setdefault(key, (value, operation))
            if earlier != value:
                message = (
                    f"{operation.origin}: {self._name} is wrong: {problem.format(earlier)}. "
                    f"The other use is at {other.origin}"
                )
                raise VerificationError(message, fault, rank, number)
