"""Every name that the manual shows exists."""

import pkgutil
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import plait

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]

# Not after a dot or a slash, as in `torch.ops.plait.x` or a path.
DOTTED = re.compile(r"(?<![\w./])plait(?:\.[A-Za-z_]\w*)+")
IMPORTED = re.compile(r"from (plait[\w.]*) import (\w+(?:, \w+)*)")

MEMBER = re.compile(r"(?<![\w.])(comm|work)\.([A-Za-z_]\w*)")
TORCHCOMMS_MEMBERS = {"get_backend_impl"}  # Its communicator is a `comm` too.


def names_in(text):
    yield from DOTTED.findall(text)
    for module, names in IMPORTED.findall(text):
        yield from (f"{module}.{name}" for name in names.split(", "))


def missing_names(text):
    missing = set()
    for name in names_in(text):
        if name.startswith("plait.torchft") and not find_spec("torchft"):
            continue  # `make test-stacks` has it, and checks these names.
        try:
            pkgutil.resolve_name(name)
        except AttributeError:
            missing.add(name)
    return missing


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_dotted_names_resolve(page):
    assert not missing_names(page.read_text())


def test_a_wrong_name_is_noticed():
    text = "`plait.init`, `plait.bench.mesure` and\nfrom plait import INPUT, OUTPT"
    assert missing_names(text) == {"plait.bench.mesure", "plait.OUTPT"}


def test_methods_and_properties_exist():
    shown = {found for page in PAGES for found in MEMBER.findall(page.read_text())}
    with plait.init(rank=0, size=1) as comm:
        objects = {"comm": comm, "work": comm.barrier(async_op=True)}
        missing = {name for variable, name in shown if not hasattr(objects[variable], name)}
    assert missing == TORCHCOMMS_MEMBERS


def test_subpackages_load_on_first_use():
    script = "import plait; plait.msccl.MSCCLProgram; plait.topology.gpus.discover_gpus"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_without_torchft_its_module_says_what_to_install():
    script = "import sys; sys.modules['torchft'] = None; import plait.torchft"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.endswith("plait.torchft needs torchft: pip install torchft\n")
