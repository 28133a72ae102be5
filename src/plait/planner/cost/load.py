"""What one slice of a schedule asks of cores and wires. Times are in nanoseconds."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from typing import NamedTuple

from plait.compiler.plan import Protocol
from plait.compiler.verifier.graph import Graph
from plait.language.places import OUTPUT, Place
from plait.language.schedule import Action, Back, Form, Step, Wire
from plait.planner.cost.links import LOCAL_BYTE, SHARED_MEMORY, STEP, network_cost, slowdown
from plait.planner.quantization import Quantization
from plait.topology import Topology

_BACK_BYTE = 0.01  # To write into lines just read: a reply, or the loan that follows one.
_SWITCH = 1500.0  # For a core to change from one rank to another.

# A rank that only sends, and to one peer, runs ahead. It fills buffers whose lines that peer has
# long been done with.
_ONE_WAY_BYTE = 0.035

# Two ranks that all-reduce trade their buffers. That makes one_shot the faster up to 16 KiB, but
# this ends it sooner, since two_shot lends the arrays of `comm.empty`.
_TRADED_BYTE = 0.03

# SHARED_MEMORY is for a pair of ranks, whose cache misses overlap with their waits. A rank with
# several peers also pays these, which were fitted to `plait tune` on 8 and 16 cores of an Intel
# Xeon. Ranks that share cores do not, since _SWITCH was fitted without them.
_PEER = 90.0  # For each peer of a step after the first, whose flags lie in lines of their own.
_LL_BYTE = 0.1  # To write or read a payload of `ll`, whose lines change cores with every message.

# Where data flows one way between two ranks, they trade no staging buffers. A rank that passes data
# on pays this as it sends, and one that only receives pays as it reads. The root of a direct reduce
# took 0.07 to 0.11 in all for each byte of each peer, on 4 to 16 cores of that Xeon.
_UNTRADED_BYTE = 0.03


class Load(NamedTuple):
    span: float  # From the first step to the last, if every rank has a core.
    core: float  # The most that any rank has to do.
    mean: float  # What each of the other ranks has to do, on average.
    wire: float  # The most that any host's interface has to carry, one way.
    calls: float  # The part of `core` that a batch of short messages pays only once.
    incast: float = 0.0  # What `wire` grows by because senders take one inbound link together.
    crossing: float = 0.0  # The bytes that `wire` is for.


def between(empty: Load, full: Load, filled: float) -> tuple[float, ...]:
    """The times of a slice with this share of the full length. Ranking is mostly calls of this."""
    span, core, mean, wire, calls, incast, _ = empty
    return (
        span + (full[0] - span) * filled,
        core + (full[1] - core) * filled,
        mean + (full[2] - mean) * filled,
        wire + (full[3] - wire) * filled,
        calls + (full[4] - calls) * filled,
        incast + (full[5] - incast) * filled,
    )


class _Message(NamedTuple):
    """One between hosts."""

    node: int
    rank: int
    source: int
    target: int
    length: float


def local_sum(operands: int, length: int) -> Load:
    """One step on a rank's own memory."""
    work = STEP + LOCAL_BYTE * length * (operands + 1)
    return Load(work, work, work, 0, 0)


def _converting(step: Step, form: Form, quantization: Quantization) -> float:
    """For a byte of the caller's."""
    stores = any(isinstance(each, Place) and each.buffer is OUTPUT for each in step.targets)
    dequantized = sum(form.sources) * (len(form.sources) > 1) + (form.result and stores)
    return dequantized * quantization.to_dequantize + step.quantizes * quantization.to_quantize


def _waves(graph: Graph, order: list[int], hosts: tuple[int, ...]) -> list[int]:
    """For each step, the longest chain of messages between hosts that it has to wait for."""
    waves = [0] * len(order)
    for node in order:
        host, wave = hosts[graph.sites[node].rank], 0
        for other in graph.local[node]:
            wave = max(wave, waves[other])
        for sender in graph.senders.get(node, {}).values():
            wave = max(wave, waves[sender] + (hosts[graph.sites[sender].rank] != host))
        waves[node] = wave
    return waves


def _incast(messages: list[_Message]) -> float:
    """How much longer one wave of messages takes than its busiest link needs for them, in bytes.

    A host's link sends its ranks' messages in turn, each rank's in the engine's order, and a link
    receives one at a time. If all start with the same host, the last host's link stands idle, and
    then has all its messages at once.
    """
    turns: Counter[int] = Counter()
    queue = []
    for message in sorted(messages, key=lambda message: message.node):
        queue.append((turns[message.rank], message))
        turns[message.rank] += 1
    sent: dict[int, float] = defaultdict(float)
    departures = []
    for _, (_, _, source, target, length) in sorted(queue):
        departures.append((sent[source], target, length))
        sent[source] += length
    received: dict[int, float] = defaultdict(float)
    free: dict[int, float] = defaultdict(float)
    for start, target, length in sorted(departures):
        received[target] += length
        free[target] = max(free[target], start) + length
    return max(free.values()) - max(*sent.values(), *received.values())


def slice_load(
    graph: Graph,
    order: list[int],
    protocol: Protocol,
    topology: Topology,
    plain: int,
    stable: Container[int] = (),
    quantization: Quantization | None = None,
    forms: Mapping[int, Form] = {},
) -> Load:
    """For chunks of `plain` bytes. The steps in `stable` do not copy what they send far."""
    hosts = topology.hosts
    near, far = SHARED_MEMORY[protocol], network_cost(topology.network)
    pairs = graph.pairs()
    senders, receivers = {sender for sender, _ in pairs}, {receiver for _, receiver in pairs}
    runs_ahead = len(senders) == len(pairs) and senders.isdisjoint(receivers)
    is_all_reduce = graph.schedule.collective.name == "all_reduce"
    if protocol is Protocol.simple and runs_ahead:
        near = near._replace(write=_ONE_WAY_BYTE)
    elif topology.ranks == 2 and topology.crowding == 1 and is_all_reduce:
        near = near._replace(write=_TRADED_BYTE)
    peers = Counter(rank for pair in set(map(frozenset, pairs)) for rank in pair)
    switch = (topology.crowding > 1) * _SWITCH * topology.crowding
    free, busy, calls = ([0.0] * topology.ranks for _ in range(3))
    carried: dict[tuple[int, bool], float] = defaultdict(float)  # Bytes, by host and direction.
    partners: set[tuple[int, int]] = set()
    by_wave: dict[int, list[_Message]] = defaultdict(list)
    # With two hosts a link has one sender, and in a symmetric schedule one at a time.
    has_incast = len(topology.members) > 2 and not graph.is_symmetric
    waves = _waves(graph, order, hosts) if plain and has_incast else None
    end = [0.0] * len(order)
    for node in order:
        step, rank = graph.steps[node], graph.sites[node].rank
        start, work, host = free[rank], STEP, hosts[rank]
        for other in graph.local[node]:
            start = max(start, end[other])
        sources, has_reply = len(step.sources), graph.has_reply(node)
        targets = step.targets[:1] if step.action is Action.LEND else step.targets
        lengths: list[float] = [plain * step.chunks] * (sources + len(targets))
        if step.chunks > 1:  # The engine goes through the chunks, and packs what it sends.
            work += (step.chunks - 1) * STEP / 2 + 2 * LOCAL_BYTE * lengths[0]
        if quantization and (form := forms.get(node)):
            work += _converting(step, form, quantization) * plain
            quantized = (*form.sources, *[form.result] * len(targets))
            lengths = [plain * quantization.wire if each else plain for each in quantized]
        # Such a step hands its source to the network, and never reads it.
        only_hands = (
            node in stable
            and sources == 1
            and all(isinstance(each, Wire) and hosts[each.peer] != host for each in targets)
        )
        met: set[int] = set()
        for position, operand in enumerate((*step.sources, *targets)):
            length = lengths[position]
            if isinstance(operand, Place):
                work += 0 if only_hands else LOCAL_BYTE * length
                continue
            link = near if host == hosts[operand.peer] else far
            sends = position >= sources
            if isinstance(operand, Back):
                work += _BACK_BYTE * length
            elif sends and has_reply:
                work += link.post + _BACK_BYTE * length
            elif sends:
                work += (
                    link.post
                    + (link.hand if link is far and node in stable else link.write) * length
                )
            elif step.action is Action.MOVE or step.targets:
                if step.action is Action.MOVE:
                    sender = graph.senders[node][position]
                else:
                    sender = graph.borrower[graph.lend[node]]
                start = max(start, end[sender] + link.latency + link.wire * length + switch)
                work += link.take + link.read * length
            if link is near and peers[rank] > 1 and topology.crowding == 1:
                met.add(operand.peer)
                is_untraded = (operand.peer, rank) not in pairs if sends else rank not in senders
                if protocol is not Protocol.simple:
                    work += _LL_BYTE * length
                elif is_untraded and rank in receivers:
                    work += _UNTRADED_BYTE * length
            if link is far:
                carried[hosts[rank], sends] += length
                if sends:
                    partners.add(pair := (hosts[rank], hosts[operand.peer]))
                    if waves:
                        by_wave[waves[node]].append(_Message(node, rank, *pair, length))
                calls[rank] += link.batches * (link.post if sends else link.take)
        work += _PEER * max(len(met) - 1, 0)
        busy[rank] += work
        free[rank] = end[node] = start + work
    flows = max(Counter(host for host, _ in partners).values(), default=1)
    crossing = max(carried.values(), default=0)
    wire = crossing * far.wire * slowdown(flows)
    incast = sum(map(_incast, by_wave.values())) * far.wire
    # However little a rank has to do in a slice, it must get its core back for it.
    # `ll` lets a sender run twice as far ahead, so where it can, that is needed half as often.
    if graph.schedule.collective.has_root and protocol is not Protocol.simple:
        switch /= 2
    others = len(graph.schedule.lanes) - 1  # A symmetric schedule has one rank's.
    mean = (sum(busy) - max(busy)) / others if others else max(busy)
    return Load(max(free), max(busy) + switch, mean, wire, max(calls) + switch, incast, crossing)
