"""Random programs give the same values, strides and aliases with and without the FX pass."""

import os
from contextlib import contextmanager

from tests.frameworks.fx import fx_cases as cases
from tests.frameworks.fx.fx_checks import Checks
from tests.frameworks.fx.fx_programs import generate
from tests.frameworks.fx.fx_tracing import (
    copies,
    with_dynamo,
    with_export,
    with_functional_export,
    with_make_fx,
    without_collectives,
)

check = Checks()


@contextmanager
def program(seed, **options):
    function, source = generate(seed, **options)
    try:
        yield function
    except Exception as error:
        error.add_note(f"seed {seed}:\n{source}")
        raise


def seeds(first, count):
    return range(first, first + count * int(os.environ["SOAK"]))


def compare(tracer, seeds):
    removed = copied = 0
    for seed in seeds:
        with program(seed) as function:
            inputs = cases.transposed if seed % 4 == 3 else cases.plain
            result = without_collectives(tracer, function, inputs)
        removed, copied = removed + len(result.findings), copied + copies(result)
    assert 0 < copied < removed


@check
def under_make_fx():
    compare(with_make_fx, seeds(0, 40))


@check
def under_export():
    compare(with_export, seeds(10_000, 8))


@check
def under_functional_export():
    compare(with_functional_export, seeds(20_000, 4))


@check
def under_dynamo():
    compare(with_dynamo, seeds(30_000, 8))


test_random_programs = check.as_test()
