import pytest

from tests import hosts


def pytest_addoption(parser):
    parser.addoption("--soak", type=int, default=1, help="Multiplies the property tests' cases.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--soak") == 1:
        config.hook.pytest_deselected(items=[item for item in items if _is_for_soak(item)])
        items[:] = [item for item in items if not _is_for_soak(item)]


def _is_for_soak(item):
    return item.get_closest_marker("soak") is not None


@pytest.fixture
def soak(request):
    return request.config.getoption("--soak")


@pytest.fixture
def cluster():
    with hosts.Cluster() as cluster:
        yield cluster
