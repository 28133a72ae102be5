"""Every kernel compiles quickly and small, with the widths and the ordering that it must have."""

import os
import subprocess
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import triton
import triton.language as tl

import plait
from plait.compiler.plan import Precision, Protocol
from plait.gpu import layout
from plait.gpu.compiling import TARGETS, compile_for, compile_variant, find_target, report
from plait.gpu.limits import LIMITS
from plait.gpu.primitives import memory, routing
from plait.gpu.variants import (
    USUAL_TYPES,
    Lengths,
    Variant,
    find_arithmetic,
    variant_of,
    variants_for,
)
from plait.language.collectives import COLLECTIVES
from plait.planner.choice import LENGTHS, ranked_candidates
from plait.planner.quantization import QUANTIZABLE, Quantization
from plait.planner.spec import Constraints
from plait.planner.targets.gpu import Gpu
from tests.long.gpu.machine_code import gcn_faults, ptx_faults, wide_loops
from tests.multiprocess import cases

# Triton only warns of a shift that is out of range.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]

ARITHMETIC = {
    find_arithmetic(np.dtype(dtype).name, op)
    for dtype in cases.TYPES
    for op in cases.operators(dtype)
} - {None}
PRECISIONS = product([find_arithmetic(name, "sum") for name in USUAL_TYPES], Precision)
CALLS = [*product(ARITHMETIC, [Precision.exact]), *PRECISIONS]
EVERY = sorted({variant for call in CALLS for variant in variants_for(*call)})
SAMPLE = [
    Variant(Protocol.ll, "bfloat16"),
    Variant(Protocol.simple, "bfloat16"),
    Variant(Protocol.simple, "float16", precision=Precision.fp8, dynamic=True),
]


@pytest.fixture(autouse=True)
def own_cache(tmp_path):
    """A planted fault must not stay on disk under the real kernel's name."""
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path)
        yield


def machine_code(variant, folder):
    (binary := folder / "kernel.cubin").write_bytes(compile_variant(variant, "sm_90").asm["cubin"])
    tool = triton.knobs.nvidia.cuobjdump.path
    path = {"PATH": str(Path(tool).parent)}  # Where it finds nvdisasm.
    return subprocess.check_output([tool, "-sass", binary], env=path, text=True, timeout=120)


def timed_report(variant):
    """With the processor's seconds, ptxas' included, since other tests share the cores."""
    before = sum(os.times()[:4])
    return report(variant, "sm_90"), sum(os.times()[:4]) - before


@pytest.mark.parametrize("ranks", range(2, 9))
def test_the_planner_chooses_no_other_kernels(ranks):
    topology = plait.gpu.explain("all_reduce", ranks, 0).topology
    chosen, target = set(), Gpu(LIMITS, layout.MAX_BLOCKS)
    for collective in COLLECTIVES:
        quantizations = [None, *[Quantization(Precision.fp8, 2)] * (collective in QUANTIZABLE)]
        for quantization, length in product(quantizations, LENGTHS[::6]):
            wanted = Constraints(quantization=quantization)
            chosen.add(ranked_candidates(collective, topology, 0, wanted, length, target)[0][0])
    arithmetic = find_arithmetic("bfloat16", "avg")
    variants = {
        variant_of(candidate.plan(rank), arithmetic, Lengths.EVEN)
        for candidate, rank in product(chosen, range(ranks))
    }
    assert len(chosen) >= 12 and variants <= set(EVERY) and len(variants) <= 5


@pytest.mark.parametrize("variant", EVERY, ids=str)
def test_for_an_h100(variant, tmp_path):
    compiled, seconds = timed_report(variant)
    for _ in range(2):  # The first in a process also starts the compiler up.
        seconds = seconds if seconds < 3 else timed_report(variant)[1]
    assert seconds < 3
    assert compiled.registers <= 64 and compiled.stack_bytes == 0
    assert not ptx_faults(variant, compiled.code)
    # `simple` has one loop for copies and one for sums. Quantized values give a thread fewer bits.
    has_two = variant.protocol is Protocol.simple and not (variant.precision or variant.dynamic)
    assert wide_loops(machine_code(variant, tmp_path)) >= 1 + has_two


def faults(variant, target):
    check = gcn_faults if target == "gfx942" else ptx_faults
    return check(variant, report(variant, target).code)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_for_other_gpus(target, soak):
    for variant in SAMPLE if soak == 1 else EVERY:
        assert not faults(variant, target), variant


@pytest.mark.parametrize("name", USUAL_TYPES)
def test_the_usual_kernels_compile_for_a_t4(name):
    """The first call loads them all, so one that fails would send every call through the host."""
    assert ".target sm_75" in compile_variant(Variant(Protocol.simple, name), "sm_75").asm["ptx"]


@pytest.mark.parametrize("target", TARGETS)
def test_the_kernels_round_a_dynamic_call(target):
    prepare = compile_for(routing.prepare, find_target(target))
    add_rows = compile_for(routing.add_rows, find_target(target), TYPE=tl.bfloat16, OP="sum")
    assert prepare.kernel and add_rows.kernel


@triton.jit
def nothing():
    pass


@triton.jit
def barrier_alone():
    tl.debug_barrier()


@triton.jit
def release_within_the_gpu(address, word, mask):
    tl.atomic_xchg(memory.word_at(address), word, mask, sem="release", scope="cta")


@triton.jit
def load_in_halves(address, mask):
    return memory.load(address, mask, 8), memory.load(address + 1024, mask, 8)


@pytest.mark.parametrize(
    ("target", "name", "planted", "fault"),
    [
        ("sm_90", "release", memory.signal, "a flag that does not release"),
        ("sm_90", "release", release_within_the_gpu, "an atomic or a fence of an unexpected scope"),
        ("sm_90", "acquire", memory.read, "a flag that is not acquired"),
        ("sm_90", "barrier", nothing, "no barrier between data and flag"),
        ("gfx942", "release", memory.signal, "a flag that does not release"),
        ("gfx942", "barrier", barrier_alone, "no wait between data and flag"),
        (
            "gfx942",
            "barrier",
            barrier_alone,
            "a wave passes the barrier before its stores have ended",
        ),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_the_checks_of_ordering_notice(target, name, planted, fault):
    with mock.patch.object(memory, name, planted):
        assert fault in faults(Variant(Protocol.simple), target)


def test_the_check_of_widths_notices(tmp_path):
    with mock.patch.object(memory, "load_unit", load_in_halves):
        assert wide_loops(machine_code(Variant(Protocol.simple), tmp_path)) == 0
