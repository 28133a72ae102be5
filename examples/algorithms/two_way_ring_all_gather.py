"""All-gather on a two-way ring: every input goes halfway around each way, in N // 2 hops."""

import argparse

from plait.msccl import XML, AllGather, Buffer, Check, MSCCLProgram, chunk, ring

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--npus_count", type=int, required=True, metavar="N")
parser.add_argument("--chunks_per_npu", type=int, default=1, metavar="C")
args = parser.parse_args()
n, size = args.npus_count, args.chunks_per_npu
if min(n, size) < 1:
    parser.error("N and C must be at least 1")

with MSCCLProgram("two_way_ring_all_gather", ring(n), AllGather(n, size, True), instances=1):
    for owner in range(n):
        for way, hops in ((1, n // 2), (-1, (n - 1) // 2)):
            c = chunk(owner, Buffer.output, owner * size, size)
            for hop in range(1, hops + 1):
                c = c.copy((owner + way * hop) % n)

    Check()
    XML()
