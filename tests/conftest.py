import pytest

from tests import hosts


def pytest_addoption(parser):
    parser.addoption("--soak", type=int, default=1, help="Multiplies the property tests' cases.")


@pytest.fixture
def soak(request):
    return request.config.getoption("--soak")


@pytest.fixture
def cluster():
    with hosts.Cluster() as cluster:
        yield cluster
