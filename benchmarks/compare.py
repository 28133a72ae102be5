"""Measure Plait against MPI, Gloo and a bare C loop.

    python benchmarks/compare.py                       # every section
    python benchmarks/compare.py small gpt2 --rounds 5
    python benchmarks/compare.py small --check         # each figure beside its target
    python benchmarks/compare.py all-reduce --sizes 16K,4M --contenders plait,openmpi,bare
    python benchmarks/compare.py strided --cases transposed --unpinned

Run nothing else meanwhile. The exit status is 2 if a contender fails, and with --check 1 if a
target is missed. benchmarks/README.md describes the method.
"""

import argparse
import json
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from harness.command import add_common_options, hardware, machine, open_console, pattern, run
from harness.interleave import CONTENDERS
from harness.jobs import Job, JobError
from harness.peers import WHEELS
from harness.report import show_figures, show_table, show_targets
from sections import (
    calls,
    choice,
    churn,
    compiling,
    costs,
    decoding,
    faults,
    footprint,
    groups,
    hosts,
    inference,
    jax_graphs,
    network,
    one_device_torch,
    perplexity,
    placements,
    planning,
    predictions,
    pytorch,
    reproducible,
    serving,
    speed,
    synthesis,
    training,
    variety,
)

SECTIONS = {
    "all-reduce": speed.all_reduce,
    "others": speed.others,
    "between": variety.between,
    "fresh": variety.fresh,
    "bfloat16": variety.bfloat16,
    "deepspeed": variety.deepspeed,
    "oneccl": variety.oneccl,
    "small": speed.small,
    "async": calls.asynchronous_calls,
    "objects": calls.scalars_and_objects,
    "strided": calls.strided_arrays,
    "calls": calls.other_forms,
    "types": costs.types,
    "many": costs.many_at_once,
    "oversubscribed": partial(speed.oversubscribed, ranks=4),
    "oversubscribed-8": partial(speed.oversubscribed, ranks=8),
    "torch": pytorch.collectives,
    "torch-small": pytorch.fixed_costs,
    "torch-calls": pytorch.other_forms,
    "gpt2": decoding.gpt2,
    "ddp": training.ddp,
    "fsdp2": training.fsdp2,
    "vllm": serving.one_host,
    "vllm-hosts": serving.two_hosts,
    "memory": footprint.memory,
    "large": footprint.large,
    "growth": footprint.growth,
    "idle": footprint.idle,
    "startup": footprint.startup,
    "tcp": network.tcp,
    "hosts": hosts.hosts,
    "shaped": network.shaped,
    "scale": network.scale,
    "planning": planning.planning,
    "choice": choice.choice,
    "reproducible": reproducible.cost,
    "precision": inference.precision,
    "precision-error": inference.errors,
    "routing": inference.routing,
    "torch-graph": one_device_torch.torch_graph,
    "jax-graph": jax_graphs.one_device,
    "jax-psum": jax_graphs.psum,
    "jax-calls": jax_graphs.other_collectives,
    "perplexity": perplexity.perplexity,
    "placements": placements.placements,
    "faults": faults.faults,
    "groups": groups.groups,
    "churn": churn.churn,
    "predictions": predictions.predictions,
    "compiling": compiling.compiling,
    "synthesis": synthesis.synthesis,  # Last, since a child's peak memory starts at its parent's.
}


def lacking(section: str, text: Path | None) -> str | None:
    """What a section needs that only the user can provide."""
    if section == "perplexity" and not text:
        return "it needs --text"
    if section == "deepspeed" and not find_spec("deepspeed"):
        return "DeepSpeed is not installed"
    if section == "deepspeed" and hardware().endswith("AVX2"):
        return "DeepSpeed's operator crashes without AVX-512"
    if section == "oneccl" and section not in WHEELS:
        return "oneCCL has wheels only for x86-64"
    if section.startswith("vllm") and not serving.PYTHON.exists():
        return "it needs `make vllm-venv`"
    return None


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; all by default")
    add("--contenders", type=lambda text: text.split(","), help=f"of {','.join(CONTENDERS)}")
    add("--cases", type=pattern, metavar="REGEX", help="in a sweep, only the cases that it matches")
    add("--unpinned", action="store_true", help="let every rank run on both cores")
    add("--model", help="in place of a section's own: a name on the Hub, or a local folder")
    add("--text", type=Path, metavar="FILE", help=f"for perplexity. {perplexity.ADVICE}")
    add(
        "--allocator",
        choices=["keeping", "default"],
        default="keeping",
        help="in training: keep freed memory, as the example does, or leave glibc as it is",
    )
    add("--check", action="store_true", help="show the targets, and exit with 1 if one is missed")
    add_common_options(parser)
    options = parser.parse_args()
    for given, known in ((options.sections, SECTIONS), (options.contenders or [], CONTENDERS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"unknown name {unknown[0]!r}; choose from {', '.join(known)}")
    return options


def main() -> int:
    options = parse()
    Job.pins = not options.unpinned
    console = open_console(options)
    results, failures = {}, {}
    for name in options.sections or SECTIONS:
        try:
            if reason := lacking(name, options.text):
                if options.sections:
                    raise JobError(reason)
                print(f"{name} is left out: {reason}", file=sys.stderr)
                continue
            found = SECTIONS[name](options)
        except JobError as error:
            failures[name] = str(error)
            print(f"{name}: {error}", file=sys.stderr)
        else:
            results[name] = found if isinstance(found, list) else [found]
            for result in results[name]:
                show_table(console, result.title, result.columns, result.rows)

    figures = [figure for found in results.values() for each in found for figure in each.figures]
    if figures:
        (show_targets if options.check else show_figures)(console, figures)
    about = machine() if results else {}
    console.print(", ".join(f"{key} {value}" for key, value in about.items()), highlight=False)
    if options.json:
        sections = {
            name: [each.as_json(options.check) for each in found] for name, found in results.items()
        }
        print(json.dumps({"machine": about, "sections": sections, "failures": failures}))
    return 2 if failures else int(options.check and not all(figure.met for figure in figures))


if __name__ == "__main__":
    run(main)
