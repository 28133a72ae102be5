"""Random algorithms that are right by construction, for the passes and the engine to get wrong."""

import random
from itertools import pairwise

import plait
from plait import INPUT, OUTPUT, SCRATCH
from plait.language.collectives import COLLECTIVES


def random_algorithm(seed, ranks):
    """Partial sums wander through scratch that is reused, and results spread along random trees.

    Neighbouring chunks may take the same way, in ranges that differ from one operation to the next.
    """
    rng = random.Random(seed)
    kind = rng.choice([plait.AllReduce, plait.AllReduce, *COLLECTIVES.values()])
    contract = kind(ranks)
    blocks = max(len(contract.input_blocks(0)), len(contract.output_blocks(0)))
    width = rng.choice([1, 1, 2, 3])
    parts = width * rng.randint(1, 3 if width == 1 else 2)

    def write(p):
        dice = random.Random(seed + 1)
        used = [set() for _ in p.ranks]

        def spare():
            rank = dice.choice(p.ranks)
            index = min(set(range(len(used[rank]) + 1)) - used[rank])
            used[rank].add(index)
            return p.chunk(rank, SCRATCH, index * width)

        def reduce(sources, into, channel=0):
            edges = [0, *(edge for edge in range(1, width) if dice.random() < 0.3), width]
            for start, end in pairwise(edges):
                *operands, target = (
                    p.chunk(each.rank, each.place.buffer, each.place.position + start, end - start)
                    for each in (*sources, into)
                )
                p.reduce(operands, into=target, channel=channel)
            return into

        def places(buffer, block, part):
            for rank in p.ranks:
                if block in (own := p.collective.blocks(rank, buffer)):
                    yield p.chunk(rank, buffer, own.index(block) * parts + part)

        for block in sorted({b for rank in p.ranks for b in p.collective.output_blocks(rank)}):
            for part in range(0, parts, width):
                pool = list(places(INPUT, block, part))
                wanting = list(places(OUTPUT, block, part))
                dice.shuffle(wanting)
                while dice.random() < 0.6:
                    dice.shuffle(pool)
                    taken = [pool.pop() for _ in range(dice.randint(1, len(pool)))]
                    pool.append(reduce(taken, into=spare(), channel=dice.randrange(2)))
                having = [reduce(pool, into=wanting.pop())]
                for chunk in wanting:
                    source = dice.choice(having)
                    having.append(reduce([source], into=chunk, channel=dice.randrange(2)))
                for own in used:
                    own.clear()

    return plait.algorithm(kind, chunks=blocks * parts, name=f"random_{seed}")(write)
