"""The three ways to install Plait with its engine, each into a clean environment.

They need a package index, so only `make test-install` collects them. The wheel runs with the oldest
dependencies that pyproject.toml allows, and the source distribution is built with the oldest tools.
"""

import os
import re
import shlex
import sys
import tarfile
import tomllib
import venv
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.shell import Shell
from tests.unit.packaging.installation import ROOT

DEADLINE = 900
pytestmark = pytest.mark.timeout(2 * DEADLINE)

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# The oldest NumPy has no wheels for later ones.
OLDEST_PYTHON = PYPROJECT["project"]["requires-python"] == ">={}.{}".format(*sys.version_info)


class User(Shell):
    """A folder and an environment outside the checkout, which can see nothing of it."""

    def __init__(self, folder):
        super().__init__(folder)
        self.deadline = DEADLINE
        self.prefix = folder / "venv"
        venv.create(self.prefix, symlinks=True)
        del self.env["PYTHONPATH"]
        path = [entry for entry in os.get_exec_path() if not Path(entry).is_relative_to(ROOT)]
        self.env["PATH"] = os.pathsep.join([str(self.prefix / "bin"), *path])
        self.env["REQUIRE_PLAIT_ENGINE"] = "1"

    def output(self, *command, env=None):
        done = self.run(*command, program=[], env=env, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def build(self, *arguments):
        """Runs the developer's Python, with the tools of `make build`. Gives what it built."""
        self.output(sys.executable, *arguments, env={"PATH": os.environ["PATH"]})
        [built] = self.folder.glob("plait-*")
        return built

    def install(self, *requirements, env=None):
        pip = (sys.executable, "-m", "pip", "--python", self.prefix / "bin" / "python")
        self.output(*pip, "install", "--no-compile", *requirements, env=env)

    def tracked(self, *folders):
        return set(self.output("git", "-C", ROOT, "ls-files", *folders).splitlines())


@pytest.fixture
def user(tmp_path):
    with closing(User(tmp_path)) as user:
        yield user


def oldest(requirements):
    return [each.replace(">=", "==") for each in requirements] if OLDEST_PYTHON else []


def follow_the_readme(user):
    engine = user.output("python", "-c", "import plait._native as engine; print(engine.__file__)")
    assert Path(engine.strip()).is_relative_to(user.prefix)
    assert ".symtab" not in user.output("readelf", "--sections", "--wide", engine.strip())

    for command in (["plait"], ["python", "-m", "plait"]):
        assert user.output(*command, "--version") == f"plait {PYPROJECT['project']['version']}\n"
    assert "--ranks" in user.output("plait", "bench", "--help")
    assert "Missing argument" in user.run("bench", program=["plait"], text=True).stderr
    assert "</html>" in user.output("plait", "show", "ring", "--topology", "ring:4")
    demo = ("plait", "bench", "all_reduce", "--ranks", "2", "--maxbytes", "4K")
    assert "4096" in user.output(*demo)
    assert "bfloat16" in user.output(*demo, "--dtype", "bfloat16")

    readme = (ROOT / "README.md").read_text()
    name, source = re.search(r"```python\n# (\S+)\n(.*?)```", readme, re.DOTALL).groups()
    (user.folder / name).write_text(source)
    command = re.search(rf"^plait run .*{re.escape(name)}", readme, re.MULTILINE)[0]
    assert user.output(*shlex.split(command)).count("[1. 1. 1. 1.]") == 2


def test_wheel(user):
    # `make build` has left everything compiled there. Only the wheel's copy is stripped.
    reuse = ("--no-build-isolation", "--config-settings", f"build-dir={ROOT / 'build' / 'native'}")
    wheel = user.build("-m", "pip", "wheel", "--no-deps", *reuse, ROOT)
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    package = {f"src/{name}" for name in names if ".dist-info/" not in name}
    assert package >= user.tracked("src")
    [engine] = [name for name in package - user.tracked("src") if not name.endswith(".py")]
    assert engine.startswith("src/plait/_native.")

    user.install(wheel, *oldest(PYPROJECT["project"]["dependencies"]))
    follow_the_readme(user)


def test_source_distribution(user):
    backend = PYPROJECT["build-system"]["build-backend"]
    source = f"import os, sys, {backend} as b; os.chdir(sys.argv[1]); b.build_sdist(sys.argv[2])"
    sdist = user.build("-c", source, ROOT, user.folder)
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names >= user.tracked("src", "native", "tests", "testbed", "LICENSE")
    assert not [name for name in names if re.search(r"^(build|\.venv)/|\.(so|pyc)$", name)]

    tools = user.folder / "tools.txt"
    tools.write_text("\n".join(oldest(PYPROJECT["build-system"]["requires"])))
    # Which of the two reaches the build's environment depends on the version of pip.
    user.install(sdist, env={"PIP_CONSTRAINT": str(tools), "PIP_BUILD_CONSTRAINT": str(tools)})
    follow_the_readme(user)


def test_git_url(user):
    """This installs the last commit, and not the working tree."""
    user.install(f"git+{ROOT.as_uri()}")
    follow_the_readme(user)
