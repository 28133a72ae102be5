"""`CallSpec` states in Python the rules that a communicator applies in C++. They must agree."""

from dataclasses import replace
from itertools import product
from unittest import mock

import numpy as np
import pytest

import plait
from plait.language.collectives import OPERATORS
from plait.planner.arguments import read_call
from plait.runtime import planning
from tests.multiprocess import cases


def asked_by_a_call(collective, dtype, **options):
    """What a communicator asks of the planner, or None if it refuses the call."""
    spy = mock.patch.object(planning, "plans_for", wraps=planning.plans_for)
    with plait.init(rank=0, size=1) as comm, spy as plans_for:
        try:
            getattr(comm, collective)(np.ones(4, dtype), **options)
        except (TypeError, ValueError):
            return None
    return plans_for.call_args.args[4]


def asked_by_explain(collective, dtype, **options):
    try:
        return read_call(collective, 1, 16, dtype=np.dtype(dtype).name, **options)[3]
    except ValueError:
        return None


@pytest.mark.parametrize("dtype", cases.TYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_types_operators_and_precisions(no_launcher, monkeypatch, dtype):
    for op, (reproducible, precision) in product(OPERATORS, [(True, None), (False, "fp8")]):
        monkeypatch.setenv("PLAIT_REPRODUCIBLE", str(int(reproducible)))
        call = {"op": op, "precision": precision}
        explained = asked_by_explain("all_reduce", dtype, reproducible=reproducible, **call)
        assert asked_by_a_call("all_reduce", dtype, **call) == explained, call


def test_counts(no_launcher):
    even = asked_by_a_call("all_to_all", "float32")
    uneven = asked_by_a_call("all_to_all", "float32", send_counts=[4], recv_counts=[4])
    assert even == asked_by_explain("all_to_all", "float32")
    assert uneven == asked_by_explain("all_to_all", "float32", counts=[4])
    assert uneven == replace(even, is_alltoallv=True)
