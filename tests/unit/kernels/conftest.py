import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.unit.kernels.driver import Driver, build, instruction_sets

CROSS_COMPILER = "aarch64-linux-gnu-g++"
EMULATOR = "qemu-aarch64"
HOST_SETS = {"x86_64": ["baseline", "avx2", "avx512"], "aarch64": ["neon"]}


@pytest.fixture(scope="session")
def host_build() -> Path:
    return build("host")


def emulated_neon() -> Driver:
    for tool in (CROSS_COMPILER, EMULATOR):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    folder = build(
        "aarch64",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={CROSS_COMPILER}",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",  # The emulator then needs no system root.
    )
    return Driver(EMULATOR, folder / "driver", "neon", emulated=True)


@pytest.fixture(
    scope="session",
    params=[
        *HOST_SETS.get(platform.machine(), ["baseline"]),
        pytest.param("emulated-neon", marks=pytest.mark.slow),
    ],
)
def kernels(request: pytest.FixtureRequest) -> Iterator[Driver]:
    """Each instruction set in turn."""
    if request.param == "emulated-neon":
        driver = emulated_neon()
    else:
        program = request.getfixturevalue("host_build") / "driver"
        if request.param not in instruction_sets(program)[1]:
            pytest.skip(f"this CPU lacks {request.param}")
        driver = Driver(program, request.param)
    yield driver
    driver.close()
