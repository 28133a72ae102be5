"""Making do with an interpreter that is ending."""

import gc
import io
import select
import signal
import sys
import threading
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")

# What pickles of arrays and containers name. To keep the program's own modules too would delay the
# finalisers of their globals until these packages are unusable.
_KEPT = ("builtins", "collections", "copyreg", "ml_dtypes", "numpy", "pickle", "torch")

# How long a pipe or a socket may stay full before the flush at exit passes it over.
_FULL_MILLISECONDS = 1000

_modules: dict[str, ModuleType] = {}
_watches_uncaught = False


def keep_modules() -> None:
    loaded = sys.modules.copy()
    _modules.update({name: loaded[name] for name in loaded if name.partition(".")[0] in _KEPT})


def flush_files() -> None:
    """A pending call's array may keep the program's globals, and so its files, from being closed.

    The collector cannot follow every such reference, as from a view to its base.
    """
    # If a pipe or a socket stays full, another thread may be stuck in a write, holding its lock.
    is_alone = threading.active_count() == 1
    for each in gc.get_objects():
        try:
            is_file = issubclass(type(each), io.IOBase)  # `isinstance` would wake lazy proxies.
            if is_file and each.writable() and (is_alone or _has_room(each)):
                each.flush()
        except Exception:  # As Python does when it finalises a file.
            continue


def _has_room(file: io.IOBase) -> bool:
    poll = select.poll()
    poll.register(file, select.POLLOUT)
    return bool(poll.poll(_FULL_MILLISECONDS))


def with_imports(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Lets `function` import the kept modules.

    Python empties `sys.modules` before it finalises the modules' globals.
    """

    @wraps(function)
    def call(*arguments: _P.args, **options: _P.kwargs) -> _R:
        if not sys.is_finalizing():
            return function(*arguments, **options)
        lent = {name: module for name, module in _modules.items() if name not in sys.modules}
        sys.modules.update(lent)
        try:
            return function(*arguments, **options)
        finally:
            for name in lent:
                sys.modules.pop(name, None)

    return call


def on_uncaught(kind: type[BaseException], action: Callable[[], None]) -> None:
    """From now on, act when Python prints such an error of an exit handler or a finaliser."""
    global _watches_uncaught
    if _watches_uncaught:
        return
    _watches_uncaught = True
    show_unraisable, show = sys.unraisablehook, sys.excepthook

    def unraisablehook(unraisable: Any) -> None:
        if isinstance(unraisable.exc_value, kind):
            action()
        show_unraisable(unraisable)

    def excepthook(its_kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if isinstance(error, kind):  # `weakref.finalize` shows its errors this way.
            action()
        show(its_kind, error, trace)

    sys.unraisablehook, sys.excepthook = unraisablehook, excepthook


def restore_signals() -> None:
    """As Python does when it ends. A handler of its own could not end a wait that holds the GIL."""
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
