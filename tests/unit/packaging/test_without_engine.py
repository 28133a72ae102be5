"""What a student gets from `pip install .` on a laptop."""

import shutil
import sys
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest
from scikit_build_core.settings.skbuild_read_settings import SettingsReader

from tests.support.shell import without_progress
from tests.unit.packaging.installation import ROOT, Installation

pytestmark = pytest.mark.slow

MESSAGE = "Plait was installed without its engine"
FOREIGN = {"PYTHONPATH": str(Path(__file__).with_name("foreign"))}


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    installation = Installation(tmp_path_factory.mktemp("laptop"))
    done = installation.install()
    assert done.returncode == 0, done.stderr
    assert "Plait was built without its engine" in done.stdout + done.stderr
    return installation


@pytest.fixture
def laptop(installation):
    """Runs `plait` or `python` of the installation, without what macOS or Windows lacks."""
    return partial(installation.run, env=FOREIGN)


def output(done):
    assert (done.returncode, without_progress(done.stderr)) == (0, ""), done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--help", "explain"),
        ("--version", "plait 0."),
        ("run --help", "numa"),
        ("explain all_reduce --ranks 4 --bytes 1M", "Proved"),
        ("compile mesh_hierarchical --topology mesh:2x3", "</algo>"),
        ("simulate all_gather --topology torus:3x3", "synthesized"),
        ("show ring --topology ring:4", "</html>"),
    ],
)
def test_commands_that_need_no_engine(laptop, command, expected):
    assert expected in output(laptop("plait", *command.split()))


def test_a_script_compiles_and_its_xml_is_checked(laptop, tmp_path):
    script = Path(__file__).parents[3] / "examples" / "algorithms" / "ring_all_reduce.py"
    xml = output(laptop("plait", "compile", str(script), "--npus_count", "4"))
    (tmp_path / "ring.xml").write_text(xml)
    assert "is right" in output(laptop("plait", "check", str(tmp_path / "ring.xml")))


@pytest.mark.parametrize(
    "command",
    [
        "run -n 2 sum.py",
        "bench all_reduce",
        "bench all_reduce --ranks 2",
        "tune --ranks 2",
        "topo",
        "status",
    ],
)
def test_commands_that_need_the_engine_say_how_to_get_it(laptop, command):
    done = laptop("plait", *command.split())
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    [line] = done.stderr.splitlines()
    assert line.startswith(f"plait: {MESSAGE}") and "REQUIRE_PLAIT_ENGINE=1 pip install" in line


def test_an_algorithm_can_be_written_and_proved(laptop):
    source = """
from plait import INPUT, OUTPUT, AllReduce, algorithm, compile, verify

@algorithm(AllReduce)
def two_shot(p):
    for owner in p.ranks:
        shares = [p.chunk(peer, INPUT, owner) for peer in p.ranks]
        total = p.reduce(shares, into=p.chunk(owner, OUTPUT, owner))
        for peer in p.ranks:
            total.copy(peer, OUTPUT, owner)

assert verify(compile(two_shot, 4)).same_bits
"""
    output(laptop("python", "-c", source))


def test_every_name_and_every_module_from_the_planner_down_can_be_imported(laptop):
    source = """
import importlib, pkgutil, plait
from plait import *

for layer in ("planner", "algorithms", "compiler", "language", "topology"):
    package = importlib.import_module(f"plait.{layer}")
    for module in pkgutil.walk_packages(package.__path__, f"plait.{layer}."):
        importlib.import_module(module.name)
"""
    output(laptop("python", "-c", source))


def test_names_that_need_the_engine_fail_when_called(laptop):
    source = """
from plait import Communicator, Work, init, status

def annotated(comm: Communicator | None) -> Work: ...

for call in (lambda: init(rank=0, size=1), Communicator, status):
    try:
        call()
    except ImportError as error:
        print(error)
"""
    assert output(laptop("python", "-c", source)).count(MESSAGE) == 3


def test_a_closed_pipe_ends_a_command_quietly(laptop):
    source = """
import typer
from plait.cli.exits import reported_errors

try:
    with reported_errors():
        raise BrokenPipeError
except typer.Exit as ending:
    assert ending.exit_code == 141
"""
    output(laptop("python", "-c", source))


def test_torch_is_undisturbed_until_it_asks_for_plait(installation):
    source = """
import importlib, torch.distributed as dist

for ask in (
    lambda: dist.init_process_group("plait", store=dist.HashStore(), rank=0, world_size=1),
    lambda: importlib.import_module("plait.integrations.torchcomms.registration"),
):
    try:
        ask()
    except ImportError as error:
        print(error)
"""
    lines = output(installation.run("python", "-c", source)).splitlines()
    assert [line.startswith(MESSAGE) for line in lines] == [True, True]


def test_a_broken_engine_keeps_its_own_error(installation):
    engine = installation.packages / "plait" / f"_native{EXTENSION_SUFFIXES[0]}"
    engine.write_text("damaged")
    try:
        done = installation.run("python", "-c", "import plait; plait.init()")
    finally:
        engine.unlink()
    assert f"ImportError: {engine}" in done.stderr and MESSAGE not in done.stderr


def test_whoever_insists_on_the_engine_sees_why_it_fails(installation):
    done = installation.install(env={"REQUIRE_PLAIT_ENGINE": "1"})
    assert done.returncode and installation.env["CXX"] in done.stderr


def test_make_insists_on_the_engine(installation):
    pip = installation.source / ".venv/bin/pip"
    pip.parent.mkdir(parents=True)
    pip.write_text('#!/bin/sh\necho "insists: $REQUIRE_PLAIT_ENGINE"\n')
    pip.chmod(0o755)
    make = (shutil.which("make"), "-C", installation.source, "--old-file=.venv/build.stamp")
    assert "insists: 1" in installation.run(*make, "build").stdout


@pytest.mark.parametrize(
    ("platform", "tries"), [("linux", True), ("darwin", False), ("win32", False)]
)
def test_only_linux_tries_to_build_the_engine(monkeypatch, platform, tries):
    monkeypatch.delenv("REQUIRE_PLAIT_ENGINE", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        reader = SettingsReader.from_file(ROOT / "pyproject.toml", state="wheel")
    assert reader.settings.wheel.cmake == tries
