"""The stage that installs Plait in a folder, with no network and this interpreter's packages."""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

# Each module that must be there, and what to install for it.
PACKAGES = {
    "pip": "pip",
    "scikit_build_core": "scikit-build-core",
    "nanobind": "nanobind",
    "numpy": "numpy",
    "ml_dtypes": "ml_dtypes",
    "typer": "typer",
    "rich": "rich",
}


def missing_packages(packages):
    return [name for module, name in packages.items() if not find_spec(module)]


def missing_tools():
    """scikit-build-core takes CMake and Ninja from their Python packages, or else from PATH."""
    compiler = (os.environ.get("CXX") or "c++").split()[0]
    found = {
        "cmake": find_spec("cmake") or shutil.which("cmake"),
        "ninja": find_spec("ninja") or shutil.which("ninja") or shutil.which("make"),
        f"a C++20 compiler ({compiler})": shutil.which(compiler),
        "Python's headers": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    return [name for name, is_there in found.items() if not is_there]


def folder_for(source: Path) -> Path:
    """Each environment has its own, since an engine is built against one Python and one NumPy."""
    environment = hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:8]
    return source / "build" / "offline" / f"{sys.implementation.cache_tag}-{environment}"


def _digest(source):
    """Of contents and not of times, which copying a checkout to another machine does not keep."""
    digest = hashlib.sha256(sys.version.encode())
    paths = [source / "pyproject.toml", source / "CMakeLists.txt", *source.glob("native/**/*")]
    for path in sorted(filter(Path.is_file, paths)):
        digest.update(os.fsencode(path) + b"\0" + path.read_bytes())
    return digest.hexdigest()


def _install(source, folder):
    shutil.rmtree(folder / "site", ignore_errors=True)
    command = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--no-index"]
    command += ["--no-deps", "--no-build-isolation", "--target", folder / "site", "--verbose"]
    command += ["--config-settings", f"build-dir={folder / 'native'}", source]
    if subprocess.run(command, env=os.environ | {"REQUIRE_PLAIT_ENGINE": "1"}).returncode:
        sys.exit("pip could not build Plait")


def _refresh(source, package):
    """Replace all but the engine, so that a module which was deleted goes too."""
    for path in package.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.suffix != ".so":
            path.unlink()
    ignore = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(source / "src" / "plait", package, ignore=ignore, dirs_exist_ok=True)


def _require_gpu():
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} of {sys.executable} finds no GPU")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--gpu", action="store_true", help="do not compile if there is no GPU")
    options = parser.parse_args()
    folder, digest = folder_for(options.source), _digest(options.source)
    stamp, package = folder / "digest", folder / "site" / "plait"
    if package.exists() and stamp.exists() and stamp.read_text() == digest:
        _refresh(options.source, package)
        return print("copied the Python files; the engine is up to date")
    if options.gpu:
        _require_gpu()
    stamp.unlink(missing_ok=True)
    _install(options.source, folder)
    stamp.write_text(digest)
    print(f"built for Python {sys.version.split()[0]}")


if __name__ == "__main__":
    main()
