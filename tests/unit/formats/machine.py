"""A plain executor of MSCCL-IR XML, which shares no code with Plait.

It runs steps one at a time in a random order, on bags of (rank, input chunk). Every step carries
the set of all steps that must have come before it, so a race shows in any order.
"""

from collections import Counter, defaultdict, deque
from xml.etree import ElementTree

from tests.unit.compiler.interpreter import Wrong, require

RECEIVES, SENDS = {"r", "rcs", "rrc", "rrs", "rrcs"}, {"s", "rcs", "rrs", "rrcs"}
JOINS, SPLITS = {"allgather", "gather"}, {"reducescatter", "reduce_scatter", "scatter"}


def numbers(element):
    return {k: int(v) if v.lstrip("-").isdigit() else v for k, v in element.attrib.items()}


def multiplier(algo):
    """What the loaders multiply a call's count by."""
    by_ranks = ("allgather", "reducescatter", "reduce_scatter", "alltoall")
    return algo["ngpus"] if algo["coll"] in by_ranks else 1


def is_picked(text, count):
    """Whether the file's loader picks it for a call with that count of bytes, in its own mode."""
    algo = numbers(ElementTree.fromstring(text))
    nbytes, least, most = count * multiplier(algo), algo["minBytes"], algo["maxBytes"]
    if "outofplace" in algo:
        fits = least <= nbytes and (not most or nbytes <= most)
    else:
        require(least <= most, "MSCCL refuses the window")
        fits = least <= nbytes < most
    return fits and nbytes % algo["nchunksperloop"] == 0


class Machine:
    def __init__(self, text, in_place, root=0):
        tree = ElementTree.fromstring(text)
        self.algo, self.in_place, self.root = numbers(tree), in_place, root
        self.coll, self.ranks = self.algo["coll"], self.algo["ngpus"]
        # A chunk is count * multiplier / nchunksperloop, and a call's count is one rank's block.
        counts_all = self.coll in JOINS | SPLITS | {"alltoall"}
        blocks = self.ranks if counts_all else 1
        self.whole = self.algo["nchunksperloop"] * blocks // multiplier(self.algo)
        self.share = self.whole // self.ranks
        self.gpus = {int(gpu.get("id")): numbers(gpu) for gpu in tree}
        self.blocks = {
            (int(gpu.get("id")), int(tb.get("id"))): (numbers(tb), [numbers(step) for step in tb])
            for gpu in tree
            for tb in gpu
        }
        self.room = 2 if self.algo["proto"] == "Simple" else 8
        self.memory, self.touches, self.owners = {}, defaultdict(list), {}
        self.queues, self.published = defaultdict(deque), defaultdict(list)
        self.next, self.past = Counter(), defaultdict(frozenset)
        for rank in range(self.ranks):
            if rank == root or self.coll not in ("broadcast", "scatter"):
                for k in range(self.size(rank, "i")):
                    self.memory[self.address(rank, "i", k)] = Counter([(rank, k)])

    def size(self, rank, buffer):
        if buffer == "s" or self.coll == "custom":
            return self.gpus[rank][f"{buffer}_chunks"]
        return self.share if self.coll in (JOINS if buffer == "i" else SPLITS) else self.whole

    def address(self, rank, buffer, k):
        require(0 <= k < self.size(rank, buffer), "no such chunk")
        if not self.in_place or buffer == "s":
            return rank, buffer, k
        return (
            rank,
            "both",
            k + rank * self.share * (self.coll in (JOINS if buffer == "i" else SPLITS)),
        )

    def run(self, rng):
        """What each output chunk ends as."""
        todo = [block for block, (_, steps) in self.blocks.items() if steps]
        while todo:
            ready = [block for block in todo if self.can_run(block)]
            require(ready, "deadlock")
            self.execute(block := rng.choice(ready))
            if self.next[block] == len(self.blocks[block][1]):
                todo.remove(block)
        require(not any(self.queues.values()), "unreceived")
        return {
            (rank, k): self.memory[address]
            for rank in range(self.ranks)
            for k in range(self.size(rank, "o"))
            if (address := self.address(rank, "o", k)) in self.memory
        }

    def awaited(self, block, step):
        """The past of the step that ends the wait, or None while it goes on."""
        if step["depid"] < 0:
            return frozenset()
        require(step["deps"] >= 0, "no such step")
        published = self.published[block[0], step["depid"]]
        return next((past for s, past in published if s >= step["deps"]), None)

    def can_run(self, block):
        (rank, _), (tb, steps) = block, self.blocks[block]
        step = steps[self.next[block]]
        if step["type"] in RECEIVES and not self.queues[tb["recv"], rank, tb["chan"]]:
            return False
        if step["type"] in SENDS and len(self.queues[rank, tb["send"], tb["chan"]]) == self.room:
            return False
        return self.awaited(block, step) is not None

    def execute(self, block):
        (rank, _), (tb, steps) = block, self.blocks[block]
        step, site = steps[self.next[block]], (*block, self.next[block])
        kind, chunks = step["type"], range(step["cnt"])
        self.next[block] += 1
        self.past[block] |= self.awaited(block, step) | {site}
        if kind == "nop":
            return
        require(chunks, "no chunks")
        operands = []
        if kind in RECEIVES:
            values, past = self.end(block, "recv", tb["recv"], rank, tb["chan"]).popleft()
            require(len(values) == len(chunks), "counts differ")
            self.past[block] |= past
            operands.append(values)

        def addresses(side):
            return [self.address(rank, step[f"{side}buf"], step[f"{side}off"] + k) for k in chunks]

        read = [] if kind in ("r", "rcs") else addresses("src")
        written = [] if kind in ("s", "rrs") else addresses("dst")
        require(read == written or not set(read) & set(written), "overlap")
        for each in [read] * bool(read) + [written] * (kind == "re"):
            require(all(address in self.memory for address in each), "unwritten")
            operands.append([self.memory[address] for address in each])
        values = [sum(bags, Counter()) for bags in zip(*operands, strict=True)]
        if self.coll != "custom":
            require(all(len({k for _, k in bag}) == 1 for bag in values), "mixes chunks")
        self.touch(site, read, False)
        if not (kind == "cpy" and read == written):
            self.touch(site, written, True)
        require(all(buffer != "i" for _, buffer, _ in written), "input")
        self.memory.update(zip(written, values, strict=False))
        if kind in SENDS:
            require(tb["send"] >= 0, "no peer")
            self.end(block, "send", rank, tb["send"], tb["chan"]).append((values, self.past[block]))
        if step["hasdep"]:
            self.published[block].append((step["s"], self.past[block]))

    def end(self, block, way, *connection):
        require(self.owners.setdefault((way, connection), block) == block, "two thread blocks")
        return self.queues[connection]

    def touch(self, site, addresses, writes):
        for address in addresses:
            for other, wrote in self.touches[address]:
                require(not (wrote or writes) or other in self.past[site[:2]], "race")
            self.touches[address].append((site, writes))

    def contract(self):
        ranks, share, root = range(self.ranks), self.share, self.root
        rule = {
            "allreduce": lambda r, k: [(s, k) for s in ranks],
            "reduce": lambda r, k: [(s, k) for s in ranks] * (r == root),
            "broadcast": lambda r, k: [(root, k)],
            "allgather": lambda r, k: [divmod(k, share)],
            "gather": lambda r, k: [divmod(k, share)] * (r == root),
            "reducescatter": lambda r, k: [(s, r * share + k) for s in ranks],
            "scatter": lambda r, k: [(root, r * share + k)],
            "alltoall": lambda r, k: [(k // share, r * share + k % share)],
        }[self.coll.replace("_", "")]
        spots = ((r, k) for r in ranks for k in range(self.size(r, "o")))
        return {spot: Counter(rule(*spot)) for spot in spots if rule(*spot)}


def fault_of(text, rng, root=0, wanted=None):
    """What is wrong with the file in any mode that it claims, or None."""
    algo = numbers(ElementTree.fromstring(text))
    modes = [True] * algo["inplace"] + [False] * (algo.get("outofplace") or not algo["inplace"])
    try:
        for in_place in modes:
            machine = Machine(text, in_place, root)
            results = machine.run(rng)
            for spot, bag in (machine.contract() if wanted is None else wanted).items():
                require(results.get(spot) == bag, "result")
    except Wrong as wrong:
        return str(wrong)
    return None
