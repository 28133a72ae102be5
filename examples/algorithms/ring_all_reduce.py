"""All-reduce on a one-way ring: each share goes around to be summed, and again to be shared."""

import argparse

from plait.msccl import XML, AllReduce, Buffer, Check, MSCCLProgram, chunk, ring

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--npus_count", type=int, required=True, metavar="N")
parser.add_argument("--chunks_per_npu", type=int, default=1, metavar="C")
args = parser.parse_args()
n, size = args.npus_count, args.chunks_per_npu
if min(n, size) < 1:
    parser.error("N and C must be at least 1")

with MSCCLProgram("ring_all_reduce", ring(n), AllReduce(n, n * size, inplace=True), instances=1):
    for owner in range(n):
        index = owner * size
        c = chunk((owner + 1) % n, Buffer.input, index, size)
        for hop in range(2, n + 1):
            c = chunk((owner + hop) % n, Buffer.input, index, size).reduce(c)
        for hop in range(1, n):
            c = c.copy((owner + hop) % n)

    Check()
    XML()
