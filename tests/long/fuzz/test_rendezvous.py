"""A short run of the fuzzer, what longer ones have found, and who is blamed for it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import plait
from plait.bootstrap import addresses
from plait.bootstrap.launchers import slurm
from plait.bootstrap.transports import tuning
from tests.long.fuzz import rendezvous_targets as targets


def test_a_short_seeded_run_finds_nothing(tmp_path):
    pytest.importorskip("atheris")
    options = ["--runs=3000", "--seed=1", f"--findings={tmp_path}"]
    command = [sys.executable, "-m", "tests.long.fuzz.rendezvous", *options]
    done = subprocess.run(command, capture_output=True, cwd=Path(__file__).parents[3])
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-4000:]
    assert len(os.listdir(tmp_path / "rendezvous-corpus")) > 60, "coverage guides nothing"


def test_a_sound_script_gets_through_the_handshake():
    wiring = targets.shake_hands(targets.script())
    assert list(tuning.accept(wiring.table, wiring.topology)) == ["all_reduce"]
    assert [each.ports for each in wiring.endpoints] == [[("127.0.0.1", 6)]] * 3


PEER_INFO, REACHED, OFFER, PROBLEM, ENDPOINT, MISSED = range(6)


@pytest.mark.parametrize(
    ("exchange", "rank", "change"),
    [
        *((exchange, 1, 7) for exchange in range(6)),
        (PEER_INFO, 2, {"agreed": {"a": []}}),
        (PEER_INFO, 1, {"cores": "0"}),
        (PEER_INFO, 1, {"crowding": float("nan")}),
        (PEER_INFO, 0, {"table": {"entries": [{}], "processor": ""}}),
        (REACHED, 1, [{"abstract": [2]}, True]),
        (REACHED, 1, [{"abstract": [0], "file": [0]}, True]),
        (OFFER, 1, {"ports": []}),
        (OFFER, 1, {"ports": [["a.name", 1]]}),
        (OFFER, 2, {"speeds": [0.5]}),
        (OFFER, 2, {"speeds": [10**400]}),
        (ENDPOINT, 1, {"name": "no hex"}),
        (ENDPOINT, 1, {"error": [0]}),
        (MISSED, 2, [3]),
    ],
)
def test_the_author_of_a_malformed_value_is_named(exchange, rank, change):
    script = list(map(json.loads, targets.script().splitlines()))
    values = script[exchange]
    values[rank] = values[rank] | change if isinstance(change, dict) else change
    with pytest.raises(plait.MismatchError, match=f"rank {rank} sent a malformed"):
        targets.shake_hands(targets.lines(*script))


def with_no_endpoint(rank):
    script = list(map(json.loads, targets.script().splitlines()))
    script[ENDPOINT][rank] = {"error": "none"}
    return targets.shake_hands(targets.lines(*script))


def test_a_rank_without_an_endpoint_cannot_have_missed_a_greeting():
    with pytest.raises(plait.MismatchError, match="rank 1 sent a malformed"):
        with_no_endpoint(1)


def test_a_rank_whose_offer_comes_back_as_an_error_stays_on_tcp():
    assert [each.transport for each in with_no_endpoint(0).endpoints[1:]] == ["tcp"] * 2


@pytest.mark.parametrize("zone", ["x" * 70, "\ufffd", "a..b", "", "\0"])
def test_only_an_interface_may_follow_an_address(zone):
    assert addresses.is_address("fe80::1%eth0.100") and not addresses.is_address(f"fe80::1%{zone}")


@pytest.mark.parametrize(
    "nodes", ["n[1-9999999999]", "n" + "[0-9]" * 9, "n[2-1]", f"n[{'1' * 5000}]"], ids=range(4)
)
def test_a_node_list_without_end_or_nodes_is_refused(nodes):
    with pytest.raises(ValueError, match="SLURM_STEP_NODELIST"):
        slurm.expand(nodes)
