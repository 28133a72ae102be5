import pytest

from tests import hosts
from tests.launchers.programs import Programs


@pytest.fixture
def cluster():
    with hosts.Cluster() as made:
        yield made


@pytest.fixture
def programs(cluster):
    with Programs() as made:
        yield made
