"""Random MSCCLang programs. Whatever one does is its custom collective, so all are right."""

import random
from collections import Counter

from plait.msccl import Buffer, Chunk, Collective, MSCCLProgram, ThreadblockPolicy, chunk
from plait.msccl.topologies import fully_connected


class Anything(Collective):
    def __init__(self, ranks, chunks, inplace, one_array):
        super().__init__(ranks, chunks, inplace)
        self.one_array = one_array

    def init_buffers(self):
        inputs = [[Chunk(r, k) for k in range(self.chunk_factor)] for r in range(self.num_ranks)]
        return [
            {Buffer.input: own, Buffer.output: own if self.one_array else [None] * len(own)}
            for own in inputs
        ]


def random_program(seed):
    """The program, and what each output chunk should end as: a bag of (rank, input chunk)."""
    rng = random.Random(seed)
    ranks, chunks, copies = rng.randint(2, 4), rng.randint(1, 4), rng.choice([1, 1, 2, 3])
    inplace, one_array = rng.choice([(False, False), (True, True), (True, False)])
    is_manual, names_channels, interleaved = (rng.random() < 0.4 for _ in range(3))
    program = MSCCLProgram(
        f"random_{seed}",
        fully_connected(ranks),
        Anything(ranks, chunks, inplace, one_array),
        copies,
        threadblock_policy=ThreadblockPolicy.manual if is_manual else ThreadblockPolicy.auto,
        interleaved_replication=interleaved,
        instr_fusion=rng.random() < 0.8,
    )
    writable = [Buffer.output, "a", "b", *[Buffer.input] * one_array]
    memory = {}

    def keys(rank, buffer, index, size):
        name = Buffer.input if one_array and buffer is Buffer.output else buffer
        return [(rank, name, k) for k in range(index, index + size)]

    def anywhere(buffers, size):
        return rng.randrange(ranks), rng.choice(buffers), rng.randint(0, chunks - size), size

    for rank in range(ranks):
        memory |= {key: Counter([key[::2]]) for key in keys(rank, Buffer.input, 0, chunks)}
    with program:
        last = None
        for _ in range(rng.randint(5, 60)):
            # Going on from the last result makes chains, which can fuse.
            source = last if last and rng.random() < 0.5 else None
            source = source or anywhere([Buffer.input, *writable], rng.randint(1, chunks))
            target = anywhere(writable, source[3])
            read, written = keys(*source), keys(*target)
            if not all(key in memory for key in read) or set(read) & set(written):
                continue
            channel = rng.randrange(2) if names_channels else 0
            options = {"ch": channel} if names_channels else {}
            if is_manual:
                options |= {"sendtb": 2 * target[0] + channel, "recvtb": 2 * source[0] + channel}
            values = [memory[key] for key in read]
            if all(key in memory for key in written) and rng.random() < 0.5:
                chunk(*target).reduce(chunk(*source), **options)
                values = [bag + memory[key] for bag, key in zip(values, written, strict=True)]
            else:
                chunk(*source).copy(*target[:3], **options)
            memory.update(zip(written, values, strict=True))
            last = target
        chunk(0, Buffer.input, 0).copy(1, Buffer.output, 0, ch=2)
        memory[keys(1, Buffer.output, 0, 1)[0]] = memory[0, Buffer.input, 0]

    def spot(rank, k, copy):
        return rank, k * copies + copy if interleaved else copy * chunks + k

    return program, {
        spot(rank, key[2], copy): Counter({spot(*s, copy): n for s, n in memory[key].items()})
        for rank in range(ranks)
        for key in keys(rank, Buffer.output, 0, chunks)
        for copy in range(copies)
        if key in memory
    }
