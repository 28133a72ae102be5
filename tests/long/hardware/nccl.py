"""The stage that times the communicator beside NCCL, with a process and a GPU for each rank.

A rehearsal has Gloo in NCCL's place.
"""

import argparse
import os
import statistics
import tempfile
import warnings
from functools import partial

import torch
import torch.distributed as dist

from plait.cli.sizes import parse_size, size_name
from tests.long.hardware.arrays import Arrays, Draw
from tests.long.hardware.speed import SIZES, calls_in_graph, case_of
from tests.long.hardware.streams import describe, open_streams, require_device, skip
from tests.multiprocess.gpu import ranks

DEADLINE = 3000  # The stage's limit comes first.

# PyTorch's all-reduce works in place, and so Plait's is timed in place too.
NCCL = {
    "all_reduce": lambda x, out: dist.all_reduce(x),
    "all_gather": lambda x, out: dist.all_gather_into_tensor(out, x),
    "reduce_scatter": lambda x, out: dist.reduce_scatter_tensor(out, x),
}


def _graph(comm, streams, call, calls):
    """The calls of one library, checked."""
    own = [[each.data.view(torch.bfloat16) for each in guarded] for guarded in calls]
    steps = [lambda _, x=x: call(x[0], out=x[-1]) for x in own]
    streams.run(1, steps[:1])  # It loads kernels and connects, which a capture must not.
    graph = streams.capture(1, steps)
    arrays = [each for guarded in calls for each in guarded]
    for each in arrays:
        each.reset()
    comm.barrier()
    streams.replay(graph)
    faults = [fault for each in arrays for fault in each.faults()]
    assert not faults, f"{call}: {faults[0]}"
    return graph


def _microseconds(comm, streams, collective, nbytes, options):
    """For a call of Plait's and one of NCCL's: the median, over rounds, of the slowest rank's."""
    case = case_of(collective, comm.size, nbytes)._replace(in_place=collective == "all_reduce")
    draw, count = Draw(streams.device.torch_device, nbytes), calls_in_graph(nbytes, options.calls)
    calls = [Arrays(draw, case).guarded[comm.rank] for _ in range(count)]
    libraries = getattr(comm, collective), NCCL[collective]
    graphs = [_graph(comm, streams, call, calls) for call in libraries]
    token = torch.zeros(1, device=streams.device.torch_device)

    def seconds(graph):
        comm.barrier()
        # A short call on the GPUs brings the ranks into step more closely than their hosts can.
        return comm.all_reduce(streams.replay(graph, lambda _: comm.all_reduce(token)), "max")

    rounds = [list(map(seconds, graphs)) for _ in range(options.rounds)]
    return [statistics.median(times) / count * 1e6 for times in zip(*rounds, strict=True)]


def _rank_main(comm, path, options):
    warnings.simplefilter("default")
    warnings.simplefilter("ignore", FutureWarning)  # PyTorch 2.13 renames two of these calls.
    warnings.filterwarnings("error", ".*through the host")
    streams, ratios = open_streams(comm.rank), []
    say = partial(print, flush=True) if comm.rank == 0 else lambda _: None
    place = {"store": dist.FileStore(path, comm.size), "rank": comm.rank, "world_size": comm.size}
    dist.init_process_group("nccl" if streams.is_gpu else "gloo", **place)
    say(f"{comm.size} x {describe(streams)}")
    for collective in options.collectives:
        say(f"\n{collective} of bfloat16, in us\n{'Size':>8} {'Plait':>9} {'NCCL':>9} {'Ratio':>6}")
        for nbytes in options.sizes:
            ours, theirs = _microseconds(comm, streams, collective, nbytes, options)
            ratios.append(ours / theirs)
            say(f"{size_name(nbytes):>8} {ours:9.1f} {theirs:9.1f} {ratios[-1]:6.2f}")
    dist.destroy_process_group()
    comm.close()
    return ratios


def main():
    require_device()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=min(torch.cuda.device_count(), 8))
    parser.add_argument("--collectives", nargs="+", choices=NCCL, default=list(NCCL))
    parser.add_argument("--sizes", type=parse_size, nargs="+", default=SIZES, help="larger array")
    parser.add_argument("--calls", type=int, default=32, help="in a graph")
    parser.add_argument("--rounds", type=int, default=5)
    if not ranks.ON_GPU:
        parser.set_defaults(ranks=2, sizes=[1024], calls=1, rounds=1)
    options = parser.parse_args()
    if ranks.ON_GPU and not 2 <= options.ranks <= torch.cuda.device_count():
        skip("NCCL needs a GPU for each of two ranks or more: processes that share one take turns")
    # Support for calls beside a running graph, which there are none of, slows NCCL's graphs.
    settings = {"NCCL_GRAPH_MIXING_SUPPORT": os.environ.get("NCCL_GRAPH_MIXING_SUPPORT", "0")}
    settings["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = options.ranks, _rank_main, f"{folder}/store", options
        ratios, *_ = ranks.run(*arguments, env=settings, deadline=DEADLINE)
    version = ".".join(map(str, torch.cuda.nccl.version())) if ranks.ON_GPU else "(rehearsed)"
    print(f"\n{min(ratios):.2f} to {max(ratios):.2f} times the time of NCCL {version}")


if __name__ == "__main__":
    main()
