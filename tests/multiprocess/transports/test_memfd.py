"""A Python that was built against an old C library has no `os.memfd_create`."""

import errno
import os

import pytest

import plait
from plait._util import memfd
from tests.support import job


@pytest.fixture
def old_python(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)


def test_a_file_has_its_name_and_is_not_inherited(old_python):
    with open(memfd.create("example"), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:example")
        assert not os.get_inheritable(file.fileno())


def test_a_failure_keeps_its_number(old_python):
    with pytest.raises(OSError) as failure:
        memfd.create("long" * 100)
    assert failure.value.errno == errno.EINVAL


def sum_without_it(rank):
    vars(os).pop("memfd_create", None)
    with plait.init() as comm:
        return comm.all_reduce(rank + 1)


def test_ranks_share_memory_without_it():
    assert job.run(2, sum_without_it, env=job.SHM, init=False) == [3, 3]
