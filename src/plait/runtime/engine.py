"""Whether this installation has the engine. Where it cannot be built, Plait comes without it."""

import sys
from importlib.util import find_spec
from typing import NoReturn

_MODULE = "plait._native"


class MissingEngineError(ImportError):
    """The engine was never built. One that is there and fails to load raises its own error."""


def has_engine() -> bool:
    return find_spec(_MODULE) is not None


def require_engine() -> None:
    """Call it before importing what runs a job, which may need modules that only Linux has."""
    if not has_engine():
        _refuse()


def stand_in(name: str) -> type:
    """Fails when it is called, so that imports and annotations of the name still work."""
    return type(name, (), {"__new__": _refuse, "__module__": "plait"})


def _refuse(*_: object, **__: object) -> NoReturn:
    remedy = (
        "install a C++20 compiler and Python's headers (on Debian, g++ and python3-dev), then run "
        "`REQUIRE_PLAIT_ENGINE=1 pip install .` in Plait's source, which shows any build error"
        if sys.platform == "linux"
        else "install Plait on Linux, the only system that it runs on; a container or WSL will do"
    )
    raise MissingEngineError(
        "Plait was installed without its engine, so it can compile and check algorithms but not "
        f"run jobs. To get the engine, {remedy}",
        name=_MODULE,
    )
