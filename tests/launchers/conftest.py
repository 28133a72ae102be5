import pytest

from tests.launchers.programs import Programs


@pytest.fixture
def programs(cluster):
    with Programs() as made:
        yield made
