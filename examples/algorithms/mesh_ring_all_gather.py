"""All-gather on a 2D mesh: every input goes one way along a cycle through all ranks."""

import argparse

from plait.msccl import XML, AllGather, Buffer, Check, MSCCLProgram, chunk, hamiltonian_cycle, mesh

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, required=True, metavar="W")
parser.add_argument("--height", type=int, required=True, metavar="H")
args = parser.parse_args()
try:
    topology, cycle = mesh(args.width, args.height), hamiltonian_cycle(args.width, args.height)
except ValueError as error:
    parser.error(str(error))
n = topology.num_nodes()

with MSCCLProgram("mesh_ring_all_gather", topology, AllGather(n, 1, inplace=True), instances=1):
    for at, owner in enumerate(cycle):
        c = chunk(owner, Buffer.output, owner)
        for hop in range(1, n):
            c = c.copy(cycle[(at + hop) % n])

    Check()
    XML()
