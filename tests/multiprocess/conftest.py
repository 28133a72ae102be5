import os

import pytest

import plait
from tests.multiprocess import libfabric
from tests.support import job
from tests.support.shell import LAUNCHERS


@pytest.fixture(params=job.TRANSPORTS)
def transport(request):
    """The settings that put a job on each transport in turn."""
    if request.param == "fabric":
        libfabric.require()
    return job.TRANSPORTS[request.param]


@pytest.fixture
def no_launcher(monkeypatch):
    for name in [name for name in os.environ if name.startswith(LAUNCHERS)]:
        monkeypatch.delenv(name)


@pytest.fixture
def alone(no_launcher):
    with plait.init(timeout=20) as comm:
        yield comm
