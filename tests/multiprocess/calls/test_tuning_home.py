"""A job warns of the table in the user's home only if there is one."""

import warnings

import pytest

import plait
from tests.multiprocess.restrictions import drop_capabilities
from tests.support import job


def starting(rank):
    drop_capabilities()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        plait.init().barrier()
    return [str(warning.message) for warning in caught]


def warnings_with(home, table=""):
    env = {"HOME": str(home), "XDG_CACHE_HOME": "", "PLAIT_TUNING": str(table)}
    return job.run(2, starting, init=False, env=env)[0]


@pytest.fixture
def closed_home(tmp_path):
    (home := tmp_path / "home").mkdir(mode=0)
    yield home
    home.chmod(0o700)


def test_a_home_that_cannot_be_searched_is_passed_over_in_silence(closed_home):
    assert warnings_with(closed_home) == []


def test_so_is_a_home_that_leads_nowhere(tmp_path):
    (home := tmp_path / "loop").symlink_to(home)
    assert warnings_with(home) == []


def test_a_table_that_is_named_there_is_missed(closed_home):
    (warning,) = warnings_with(closed_home, closed_home / "table.json")
    assert "table.json: Permission denied" in warning


def test_a_table_that_exists_and_cannot_be_read_is_missed(tmp_path):
    (table := tmp_path / ".cache/plait/tuning.json").parent.mkdir(parents=True)
    table.touch(mode=0)
    (warning,) = warnings_with(tmp_path)
    assert f"{table}: Permission denied" in warning
