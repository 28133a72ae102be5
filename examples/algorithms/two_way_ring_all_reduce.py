"""All-reduce on a two-way ring: each share is summed from both sides, and shared to both."""

import argparse
from itertools import pairwise

from plait.msccl import XML, AllReduce, Buffer, Check, MSCCLProgram, chunk, ring

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--npus_count", type=int, required=True, metavar="N")
parser.add_argument("--chunks_per_npu", type=int, default=1, metavar="C")
args = parser.parse_args()
n, size = args.npus_count, args.chunks_per_npu
if min(n, size) < 1:
    parser.error("N and C must be at least 1")

with MSCCLProgram("two_way_ring_all_reduce", ring(n), AllReduce(n, n * size, True), instances=1):
    for owner in range(n):
        # The share on each rank from the owner outwards, for each way.
        routes = [
            [
                chunk((owner + way * k) % n, Buffer.input, owner * size, size)
                for k in range(hops + 1)
            ]
            for way, hops in ((-1, (n - 1) // 2), (1, n // 2))
        ]
        for route in routes:
            for near, far in reversed(list(pairwise(route))):
                near.reduce(far)
        for route in routes:
            for near, far in pairwise(route):
                near.copy(far.rank)

    Check()
    XML()
