import pytest

from tests.multiprocess.cli.test_explain import explain, explained, no_settings  # noqa: F401

ACROSS = ("--hosts", 4, "--bytes", "64M")


@pytest.fixture
def switch_on(monkeypatch):
    return lambda: monkeypatch.setenv("PLAIT_REPRODUCIBLE", "1")


def test_it_changes_the_choice_for_floats_and_says_so(switch_on):
    before = explained("all_reduce", *ACROSS)
    assert not before["reproducible"] and not before["verdict"]["in_rank_order"]
    switch_on()
    after = explained("all_reduce", *ACROSS)
    assert after["reproducible"] and after["verdict"]["in_rank_order"]
    text = explain("all_reduce", *ACROSS).stdout
    assert "reproducible: only" in text and "PLAIT_REPRODUCIBLE=1" in text
    assert explained("all_reduce", *ACROSS, "--dtype", "int32")["chosen"] == before["chosen"]
    assert not explained("broadcast")["reproducible"]


def test_an_algorithm_without_the_order_is_a_wrong_call(switch_on, capfd):
    switch_on()
    assert explain("all_reduce", "--algorithm", "ring").exit_code == 2
    assert "ring does not add in the order of ranks" in capfd.readouterr().err
