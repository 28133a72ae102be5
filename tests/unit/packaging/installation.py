"""An environment of its own, into which pip installs a copy of the source with no compiler."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[3]
DEADLINE = 120

_SOURCES = ("CMakeLists.txt", "LICENSE", "Makefile", "README.md", "pyproject.toml")


class Installation:
    def __init__(self, folder):
        self.folder, self.source, prefix = folder, folder / "source", folder / "venv"
        for name in ("native", "src"):
            shutil.copytree(
                ROOT / name,
                self.source / name,
                ignore=shutil.ignore_patterns("__pycache__", "*.so"),
            )
        for name in _SOURCES:
            shutil.copy(ROOT / name, self.source)
        venv.create(prefix, symlinks=True)
        self.bin = prefix / "bin"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
        # This lends the dependencies, but not the hook that finds the developer's engine.
        lent = [path for path in sys.path if path.endswith("-packages")]
        (self.packages / "dependencies.pth").write_text("\n".join(lent))
        self.env = {
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "HOME": str(folder),
            "CXX": shutil.which("false"),
        }

    def run(self, program, *args, env=None):
        return subprocess.run(
            [self.bin / program, *map(str, args)],
            cwd=self.folder,
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )

    def install(self, env=None):
        offline = ("--no-build-isolation", "--no-deps", "--no-index", "--disable-pip-version-check")
        pip = ("-m", "pip", "install", "--verbose", "--ignore-installed", "--no-compile", *offline)
        return self.run("python", *pip, self.source, env=env)
