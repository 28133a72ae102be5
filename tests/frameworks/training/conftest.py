from functools import partial

import pytest

from tests.frameworks.pytorch import ranks


@pytest.fixture
def on_ranks(on_ranks):
    return partial(on_ranks, preload=ranks.WITH_COMPILER)
