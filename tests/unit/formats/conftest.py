import pytest

import plait


@pytest.fixture
def saved(tmp_path):
    def save(content, name="schedule.xml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def loaded(saved):
    return lambda content, **options: plait.load(saved(content), **options)
