"""The seven scripts, beside the library's algorithms of the same names."""

import random
from collections import Counter
from pathlib import Path

import pytest

import plait
from plait.compiler.dataflow import program_of
from plait.msccl.scripts import compile_script
from tests.unit.formats.machine import fault_of

FOLDER = Path(__file__).parents[3] / "examples" / "algorithms"
RINGS = [
    (f"--npus_count {n} --chunks_per_npu {c}", f"ring:{n}", c)
    for n, c in ((1, 1), (2, 3), (5, 2), (8, 1))
]
MESHES = [
    (f"--width {w} --height {h}", f"mesh:{w}x{h}", 1)
    for w, h in ((2, 2), (3, 2), (4, 3), (3, 3), (1, 4))
]


def traffic(program, copies=1):
    """The chunks on each link."""
    pairs = ((s.rank, op.target.rank) for op in program.operations for s in op.sources)
    return Counter([pair for pair in pairs if pair[0] != pair[1]] * copies)


def test_there_are_seven():
    assert len(list(FOLDER.glob("*.py"))) == 7


@pytest.mark.parametrize("script", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_a_script_is_right_over_its_links_and_moves_what_the_librarys_does(
    script, tmp_path, capsys
):
    name, _, collective = script.stem.partition("_all_")
    algorithm = plait.algorithms.get(f"all_{collective}", name)
    for arguments, shape, copies in MESHES if "mesh" in name else RINGS:
        topology = plait.topology.parse(shape)
        if name not in plait.algorithms.names(f"all_{collective}", topology):
            with pytest.raises(SystemExit):
                compile_script(str(script), arguments.split())
            assert ("a line" if "1" in shape else "both sides odd") in capsys.readouterr().err
            continue
        for dialect in ("msccl", "azure", "rccl"):
            text = compile_script(str(script), arguments.split(), dialect)
            (tmp_path / "out.xml").write_text(text)
            report = plait.check(tmp_path / "out.xml", topology=topology, dialect=dialect)
            assert report.is_right and report.warnings == []
            assert fault_of(text, random.Random(0)) is None
            assert traffic(program_of(report.schedule)) == traffic(
                algorithm.trace(topology), copies
            )
