"""The offline build, on a project of Plait's shape whose engine is a file that CMake copies."""

import pytest

from tests.long.hardware.build import folder_for

FILES = {
    "pyproject.toml": """
        [build-system]
        requires = ["scikit-build-core"]
        build-backend = "scikit_build_core.build"
        [project]
        name = "plait"
        version = "0"
    """,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.21)
        project(plait LANGUAGES NONE)
        install(FILES native/engine DESTINATION plait RENAME _native.so)
    """,
    "native/engine": "first",
    "src/plait/__init__.py": "first",
    "src/plait/old.py": "",
}


@pytest.mark.slow
def test_only_a_change_to_the_engine_compiles_again(python):
    def build():
        done = python.run("-m", "tests.long.hardware.build", source)
        return done.returncode, done.stdout.decode().strip().rpartition("\n")[2]

    source = python.folder
    package = folder_for(source) / "site" / "plait"
    for name, text in FILES.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(text)
    assert build()[1].startswith("built")

    (source / "native/engine").write_text("first")
    (source / "src/plait/__init__.py").write_text("second")
    (source / "src/plait/old.py").unlink()
    assert build() == (0, "copied the Python files; the engine is up to date")
    found = {path.name: path.read_text() for path in package.iterdir()}
    assert found == {"__init__.py": "second", "_native.so": "first"}

    (source / "native/engine").unlink()
    assert build()[0] == 1
    (source / "native/engine").write_text("second")
    assert build()[1].startswith("built")
    assert (package / "_native.so").read_text() == "second"
