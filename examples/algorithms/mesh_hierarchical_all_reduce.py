"""All-reduce on a 2D mesh: reduce-scatter in rows, all-reduce in columns, all-gather in rows."""

import argparse
from itertools import pairwise

from plait.msccl import XML, AllReduce, Buffer, Check, MSCCLProgram, chunk, mesh

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, required=True, metavar="W")
parser.add_argument("--height", type=int, required=True, metavar="H")
args = parser.parse_args()
try:
    topology = mesh(args.width, args.height)
except ValueError as error:
    parser.error(str(error))
n = topology.num_nodes()


def outwards(line, at):
    """The links from line[at] to both ends, since a mesh does not wrap around."""
    return [*pairwise(line[at::-1]), *pairwise(line[at:])]


def sum_to(line, at, index, size):
    for near, far in reversed(outwards(line, at)):
        chunk(near, Buffer.input, index, size).reduce(chunk(far, Buffer.input, index, size))


def share_from(line, at, index, size):
    for near, far in outwards(line, at):
        chunk(near, Buffer.input, index, size).copy(far)


width, height = args.width, args.height
rows = [range(y * width, (y + 1) * width) for y in range(height)]

with MSCCLProgram("mesh_hierarchical_all_reduce", topology, AllReduce(n, n, True), instances=1):
    for x in range(width):  # Column x owns `height` chunks, one for each of its ranks.
        column, first = range(x, n, width), x * height
        for row in rows:
            sum_to(row, x, first, height)
        for y in range(height):
            sum_to(column, y, first + y, 1)
            share_from(column, y, first + y, 1)
        for row in rows:
            share_from(row, x, first, height)

    Check()
    XML()
