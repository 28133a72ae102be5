"""All-gather on a one-way ring: every input goes once around, in N - 1 hops."""

import argparse

from plait.msccl import XML, AllGather, Buffer, Check, MSCCLProgram, chunk, ring

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--npus_count", type=int, required=True, metavar="N")
parser.add_argument("--chunks_per_npu", type=int, default=1, metavar="C")
args = parser.parse_args()
n, size = args.npus_count, args.chunks_per_npu
if min(n, size) < 1:
    parser.error("N and C must be at least 1")

with MSCCLProgram("ring_all_gather", ring(n), AllGather(n, size, inplace=True), instances=1):
    for owner in range(n):
        c = chunk(owner, Buffer.output, owner * size, size)
        for hop in range(1, n):
            c = c.copy((owner + hop) % n)

    Check()
    XML()
