import os
from contextlib import closing

import pytest

import plait
from tests.multiprocess import libfabric
from tests.support import job
from tests.support.shell import Shell


@pytest.fixture(params=job.TRANSPORTS)
def transport(request):
    """The settings that put a job on each transport in turn."""
    if request.param == "fabric":
        libfabric.require()
    return job.TRANSPORTS[request.param]


@pytest.fixture
def shell(tmp_path):
    with closing(Shell(tmp_path)) as shell:
        yield shell


@pytest.fixture
def no_launcher(monkeypatch):
    for name in [name for name in os.environ if name.startswith(job.LAUNCHERS)]:
        monkeypatch.delenv(name)


@pytest.fixture
def alone(no_launcher):
    with plait.init(timeout=20) as comm:
        yield comm
