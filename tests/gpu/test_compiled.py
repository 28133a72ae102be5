"""The kernels compile for both vendors, and their code has the ordering that the protocols need.

The interpreter has no warps and no caches, so only this can show a missing barrier or scope.
"""

import re

import numpy as np
import pytest
import triton.language as tl
from triton.backends.compiler import GPUTarget

import plait
from plait.gpu import layout
from plait.gpu.choice import ranked_ways
from plait.gpu.compiling import compile_for
from plait.gpu.device import define
from plait.gpu.source import Form, Lengths, find_arithmetic, kernel_source
from plait.gpu.steps import routing
from plait.planner.choice import Constraints
from plait.topology import Topology
from tests.gpu.test_conformance import EVERY
from tests.runtime import cases

pytestmark = pytest.mark.slow

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
every_target = pytest.mark.parametrize("target", TARGETS)

# One letter for each instruction that matters, in the order of the text.
PTX = {
    "B": r"bar\.sync",
    "F": r"fence\.acq_rel\.sys",
    "S": r"%tid\.x.*st\.relaxed\.sys",  # A flag, a credit or a report.
    "C": r"st\.relaxed\.sys",  # A cell of ll.
    "A": r"ld\.global\.sys\.acquire|ld\.acquire\.sys",
    "R": r"(atom|red)\.global\.sys\.",  # The count of running blocks.
    "V": r"ld\.volatile\.global",
    "d": r"(ld|st)\.global",
    "?": r"\b(atom|red|fence|membar)\.|\.(cta|gpu)\b.*global|\.(acquire|release|relaxed)",
}
GCN = {
    "B": r"s_barrier",
    "F": r"buffer_wbl2 sc0 sc1",
    "I": r"buffer_inv sc0 sc1",
    "S": r"global_atomic_swap_x2 .* sc1",
    "A": r"global_atomic_add_x2 .* sc0 sc1|global_load_dwordx2 v\[\d+:\d+\], v\d+, s.* sc0 sc1",
    "C": r"_store_dwordx2 .* sc0 sc1",
    "V": r"_load_dwordx2 .* sc0 sc1",
    "R": r"global_atomic_add_x2 .* sc1",
    "?": r"_atomic_|buffer_wbl2|buffer_inv",
    "d": r"(global|buffer|flat)_(load|store)",
}


def letters(source, target):
    kernel = compile_for(define(source), TARGETS[target])
    is_amd = target == "gfx942"
    assert kernel.asm["hsaco" if is_amd else "cubin"]
    table, found = GCN if is_amd else PTX, []
    for line in kernel.asm["amdgcn" if is_amd else "ptx"].splitlines():
        found += [letter for letter, pattern in table.items() if re.search(pattern, line)][:1]
    return "".join(found)


def faults(source, target):
    code, found = letters(source, target), []
    posts, fences = source.count("wires.post("), source.count("memory.fence()")
    if "?" in code:
        found.append("an atomic or a fence with less than the system's scope")
    if "wires.await_" in source and "A" not in code:
        found.append("no acquiring load")
    if "ll.receive(" in source and "V" not in code:
        found.append("cells are read from a cache")
    if "ll.send(" in source and "C" not in code:
        found.append("cells are written to a cache")
    if target == "gfx942":
        if re.search("A(?!I)", code):
            found.append("a load that does not acquire")
        if len(re.findall("FS", code)) < posts:
            found.append("a flag that does not release")
    elif code.count("FS") < fences or (posts and not fences):
        found.append("a flag that does not release")
    if re.search("d[^B]*F", code):
        found.append("no barrier between data and flag")
    return found


def sources_of(collective, name, protocol, ranks=2, **options):
    """One rank's for each sequence of steps. The others differ only in their numbers."""
    found = plait.gpu.explain(
        collective, ranks, 1 << 16, algorithm=name, protocol=protocol, **options
    )
    kernels = map(found.kernel, range(ranks))
    return list(
        {tuple(re.findall(r"\b(?:wires|ll)\.\w+", each)): each for each in kernels}.values()
    )


def text_of(source):
    return re.sub("#.*", "", source)


@every_target
@pytest.mark.parametrize("protocol", ["ll", "simple"])
def test_every_algorithm(protocol, target, soak):
    # Several algorithms have the same steps on so few ranks.
    counts = [2] if soak == 1 else [3, 4]
    sources = {
        text_of(source): each
        for each in EVERY
        for n in counts
        for source in sources_of(*each, protocol, n)
    }
    for source, which in sources.items():
        assert not faults(source, target), which


@every_target
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16", "precision": "fp8"},
        {"dtype": "float16", "precision": "int8", "op": "avg"},
        {"dtype": "float64", "op": "min"},
    ],
    ids=lambda options: options["dtype"],
)
def test_types_and_precisions(options, target):
    assert not faults(sources_of("all_reduce", "two_shot", "simple", **options)[0], target)


@pytest.mark.soak
@every_target
def test_eight_ranks(target):
    assert not faults(
        sources_of("all_reduce", "two_shot", "simple", 8, dtype="bfloat16")[0], target
    )


@every_target
def test_all_arithmetic(target):
    names = [np.dtype(dtype).name for dtype in cases.TYPES]
    pairs = [
        (name, op)
        for name, dtype in zip(names, cases.TYPES, strict=True)
        for op in cases.operators(dtype)
    ]
    lines = [
        "import triton, triton.language as tl",
        "from plait.gpu.steps import arithmetic, places",
        "@triton.jit",
        "def kernel(x):",
        "    a, b = places.load_padded(x, 4096, 512), places.load_padded(x + 4096, 4096, 512)",
    ]
    for kind, op, averages in sorted({find_arithmetic(*pair) for pair in pairs} - {None}):
        total = f"arithmetic.unpack(a, tl.{kind}), arithmetic.unpack(b, tl.{kind}), {op!r}"
        total = f"arithmetic.fold({total})"
        total = f"arithmetic.divide({total}, 3)" if averages else total
        words = f"arithmetic.pack({total}, tl.{kind})"
        lines.append(f"    places.store_padded(x + {4096 * len(lines)}, {words}, 4096)")
    assert len(lines) > 80 and letters("\n".join(lines) + "\n", target).count("d") > 75


@every_target
def test_counts_and_routing(target):
    (way, _), *_ = ranked_ways(
        "all_to_all", Topology((0, 0)), 0, Constraints(private_lengths=True), 0
    )
    for lengths in Lengths.COUNTED, Lengths.ROUTED:
        source = kernel_source(Form(way.plan(0), 2, way.wire_channels, None, lengths))
        assert not faults(source, target)
    assert way.lanes * way.channels(0) <= layout.MOST_BLOCKS
    compile_for(routing.prepare, TARGETS[target])
    compile_for(routing.add_rows, TARGETS[target], TYPE=tl.bfloat16, OP="sum")


@pytest.mark.parametrize(
    ("target", "old", "new", "fault"),
    [
        ("sm_90", "memory.fence()", "tl.debug_barrier()", "a flag that does not release"),
        ("sm_90", "memory.fence()", "FENCE_ALONE", "no barrier between data and flag"),
        *(
            (
                target,
                "memory.fence()",
                'tl.atomic_add(memory.word_at(board), 1, scope="gpu")',
                "less than",
            )
            for target in ("sm_90", "gfx942")
        ),
    ],
)
def test_the_checks_notice(target, old, new, fault):
    alone = 'tl.inline_asm_elementwise(memory._FENCE, "=r,~{memory}", [], tl.int32, False, 1)'
    source = sources_of("broadcast", "direct", "simple")[0].replace(
        old, new.replace("FENCE_ALONE", alone)
    )
    assert any(fault in each for each in faults(source, target))
