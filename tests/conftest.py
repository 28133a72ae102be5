import os
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

from testbed import hosts
from tests.support.shell import Shell
from tests.support.skips import AllowedSkips

LONG = Path(__file__).with_name("long")


def pytest_addoption(parser):
    parser.addoption("--soak", type=int, default=1, help="Multiplies the property tests' cases.")
    parser.addoption("--allowed-skips", type=Path, help="A file of the only reasons for a skip.")


def pytest_configure(config):
    if (file := config.getoption("--allowed-skips")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(AllowedSkips(file))


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.is_relative_to(LONG):
            item.add_marker("long")
    if config.getoption("--soak") == 1:
        config.hook.pytest_deselected(items=[item for item in items if _is_for_soak(item)])
        items[:] = [item for item in items if not _is_for_soak(item)]


def _is_for_soak(item):
    return item.get_closest_marker("soak") is not None


@pytest.fixture(scope="session", autouse=True)
def own_configuration(tmp_path_factory):
    """Jobs on several hosts make a key, which must not be the user's."""
    with mock.patch.dict(os.environ, XDG_CONFIG_HOME=str(tmp_path_factory.mktemp("config"))):
        yield


@pytest.fixture
def soak(request):
    return request.config.getoption("--soak")


@pytest.fixture(params=["star", "store", "store-without-check"])
def store(request, tmp_path):
    """Each way for ranks to meet: None is at MASTER_ADDR."""
    from tests.multiprocess.bootstrap.test_startup import (  # It needs the engine.
        CheckedStore,
        FolderStore,
    )

    kinds = {"store": CheckedStore, "store-without-check": FolderStore}
    return kinds[request.param](tmp_path) if request.param in kinds else None


@pytest.fixture
def shell(tmp_path):
    with closing(Shell(tmp_path)) as shell:
        yield shell


@pytest.fixture
def cluster():
    with hosts.Cluster() as cluster:
        yield cluster


@pytest.fixture
def programs(cluster):
    from tests.support.programs import Programs  # It needs the engine.

    with Programs() as made:
        yield made
