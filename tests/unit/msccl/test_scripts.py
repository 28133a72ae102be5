"""What `compile_script` makes of a script's checks."""

import pytest

from plait.msccl.scripts import ScriptError, compile_script
from tests.unit.formats.machine import is_picked

START = """\
import sys
from msccl import *

def program(collective=AllGather(2, 1, True)):
    return MSCCLProgram("mine", fully_connected(2), collective, 1)

def send(rank):
    chunk(rank, Buffer.output, rank).copy(1 - rank)

"""


@pytest.fixture
def compiled(tmp_path):
    def compile(body):
        (tmp_path / "script.py").write_text(START + body)
        return compile_script(str(tmp_path / "script.py"))

    return compile


@pytest.mark.parametrize(
    "body",
    [
        "with program(): send(0); Check(); send(1); Check(); XML()",
        "with program(): send(0); Check(); send(1); XML(); sys.exit(0 if Check() else 3)",
        "with program(): send(0); Check()\nwith program(): send(0); send(1); Check(); XML()",
        "with program(): send(0); Check(); send(1); Check(); print('no XML')",
        "with program(): send(0); Check(); send(1); Check(); sys.exit(3)",
        "with program(): send(0); Check(); misspelt",
    ],
)
def test_any_failed_check_fails_the_script_with_its_reason(compiled, body):
    with pytest.raises(ScriptError, match=r"mine is wrong at rank 0.*output\[1\]"):
        compiled(body)


def test_a_check_that_fails_by_an_assertion_stops_the_xml(compiled):
    body = """\
class Swap(SendRecv):
    def check(self, prog):
        assert SendRecv.check(self, prog), "not swapped"

with program(Swap(2, 1, False)): chunk(0, Buffer.input, 0).copy(1, Buffer.output, 0); XML()
"""
    with pytest.raises(ScriptError, match="not swapped"):
        compiled(body)


@pytest.mark.parametrize(("options", "picked"), [("", False), ("min_bytes=0", True)])
def test_a_script_can_ask_that_a_loader_pick_its_rooted_file(compiled, options, picked):
    text = compiled(
        f"with program(Broadcast(2, 1, True, 1)): chunk(1, Buffer.input, 0).copy(0); XML({options})"
    )
    assert is_picked(text, 1024) is picked
