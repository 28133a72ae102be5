"""Tuning tables: the format, and how their times steer the planner."""

import json
import math
import os
import shutil
from pathlib import Path

import pytest

from plait.planner.choice import table
from plait.planner.spec import Constraints, Rounding
from plait.planner.targets.cpu import Cpu
from plait.planner.tuning import Timings, layout_of, read_table, timings_for, update_table
from plait.topology import Network, Topology

VERSION_1 = Path(__file__).with_name("tuning-1.json")
PAIR = Topology((0, 0))
LOOPBACK = Topology((0, 1), network=Network(speed=math.inf, virtual=True))


def stored(topology, path=VERSION_1, processor="Any"):
    return timings_for(read_table(path), layout_of(topology, processor))


def choices(collective, topology, **constraints):
    timings = stored(topology)[collective]
    rows = table(collective, topology, 0, Constraints(**constraints), Cpu(timings))
    return [(length, str(best.choice)) for length, best in rows]


def test_measured_times_decide():
    (edge, short), (_, long) = choices("all_reduce", PAIR)
    assert (edge, short, long) == (1024, "ring ll 1", "double_tree simple 2")


def test_constraints_still_hold():
    assert choices("all_reduce", PAIR, channels=1)[-1][1] == "two_shot simple 1"
    assert choices("all_reduce", PAIR, algorithm="two_shot", rounding=Rounding.ONCE) == [
        (3 << 29, "two_shot simple 1")
    ]


def test_short_measurements_say_nothing_of_long_calls():
    assert choices("broadcast", LOOPBACK)[0] == (16, "chain simple 2")
    assert choices("broadcast", LOOPBACK)[1][1] != "chain simple 2"


def test_a_table_is_for_its_own_layout_only():
    assert not stored(Topology((0, 0), 2.0)) and not stored(PAIR, processor="Other")
    assert not stored(Topology((0, 1)))


def test_an_update_keeps_other_layouts_and_collectives(tmp_path):
    path = Path(shutil.copy(VERSION_1, tmp_path))
    update_table(path, layout_of(PAIR, "Any"), {"gather": Timings([8], {"direct ll 1": [1.5]})})
    assert sorted(stored(PAIR, path)) == ["all_reduce", "gather"]
    assert stored(LOOPBACK, path)["broadcast"].times == {"chain simple 2": [9.0]}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_reads_the_same_after_an_editor_has_saved_it(tmp_path, encoding):
    text = json.dumps(json.loads(VERSION_1.read_text()), indent=4).replace("\n", "\r\n")
    (path := tmp_path / "table.json").write_bytes(text.encode(encoding))
    assert read_table(path) == read_table(VERSION_1)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"version": 1', '"version": 2', "has version 2, and this Plait reads version 1"),
        ("plait tuning", "other", "is no tuning table"),
        ("\n]}", "", "is no tuning table: Expecting"),
        ("[9.0]", "[9.0, 1]", "entry 2 is not"),
        ("[9.0]", "[NaN]", "entry 2 is not"),
        ("[9.0]", '["9"]', "entry 2 is not"),
        ("[16, 1024,", "[2048, 1024,", "entry 1 is not"),
    ],
)
def test_a_bad_table_is_named_and_left_alone(tmp_path, old, new, complaint):
    (path := tmp_path / "table.json").write_text(text := VERSION_1.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"table.json.* {complaint}"):
        update_table(path, {}, {})
    assert path.read_text() == text


def test_a_shorter_run_keeps_the_longer_times_and_the_files_mode(tmp_path):
    (path := Path(shutil.copy(VERSION_1, tmp_path))).chmod(0o600)
    update_table(path, layout_of(PAIR, "Any"), {"all_reduce": Timings([16], {"ring ll 1": [7.0]})})
    timings = stored(PAIR, path)["all_reduce"]
    assert (timings.lengths, timings.times) == (
        [16, 1024, 1 << 20],
        {"ring ll 1": [7.0, 2.0, None]},
    )
    assert path.stat().st_mode & 0o777 == 0o600


def test_only_a_regular_file_is_a_table(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        update_table(path, {}, {})
    assert path.is_fifo()
