"""Run a script that was written for msccl-tools."""

import io
import linecache
import re
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from plait._util.garbage import no_collection
from plait.errors import PlaitError, VerificationError
from plait.msccl.language.program import OUTPUT, Output
from plait.msccl.xml.loaders import find_loader
from plait.msccl.xml.writing import LimitError

_PACKAGE = str(Path(__file__).parents[1])


class ScriptError(PlaitError):
    """The script's program is wrong, or the script itself has failed."""


def compile_script(
    path: str, arguments: Sequence[str] = (), dialect: str = "msccl", *, limits: bool = True
) -> str:
    """What the script's calls of `XML()` give, or if it makes none, what it prints.

    In the first case, its prints go to standard error. If any `Check()` fails, ScriptError gives
    the first one's reason, whatever the script does before or afterwards.
    """
    find_loader(dialect)
    with open(path, "rb"):  # So that this error is not taken for one of the script's own.
        pass
    documents: list[str] = []
    errors: list[VerificationError] = []
    printed = io.TextIOWrapper(raw := io.BytesIO(), "utf-8", "replace", write_through=True)
    is_result = False

    def write(document: str) -> None:
        if sys.stdout is printed:
            documents.append(document)
        else:  # The script has redirected it, to save the XML itself.
            print(document)

    output = Output(dialect, limits, write, errors.append)
    try:
        with _as_main(path, arguments, output), redirect_stdout(printed), no_collection():
            try:
                runpy.run_path(path, run_name="__main__")
            except SystemExit as ending:
                if ending.code and not errors:
                    raise
            except Exception as error:
                if not errors:
                    raise ScriptError(_explain(error)) from None
                # `assert Check()` fails for the reason that `Check()` has found.
                if not isinstance(error, AssertionError | VerificationError):
                    raise ScriptError(f"{_explain(errors[0])}\n{_explain(error)}") from None
        if errors:
            raise ScriptError(_explain(errors[0]))
        is_result = not documents
    finally:
        text = raw.getvalue().decode(errors="replace")
        if not is_result:
            sys.stderr.write(text)
    if documents[1:]:
        print(
            f"{path} has written {len(documents)} schedules, and a file holds one", file=sys.stderr
        )
    return text if is_result else "".join(f"{document}\n" for document in documents)


@contextmanager
def _as_main(path: str, arguments: Sequence[str], output: Output) -> Iterator[None]:
    """`msccl` is this package even where msccl-tools is installed."""

    def modules(package: str) -> dict[str, object]:
        return {n: m for n, m in sys.modules.items() if f"{n}.".startswith(f"{package}.")}

    others, argv, search = modules("msccl"), sys.argv, sys.path
    for name in others:
        del sys.modules[name]
    for name in modules("plait.msccl"):
        sys.modules[name.removeprefix("plait.")] = sys.modules[name]
    sys.argv, sys.path = [path, *arguments], [str(Path(path).resolve().parent), *search]
    token = OUTPUT.set(output)
    try:
        yield
    finally:
        OUTPUT.reset(token)
        sys.argv, sys.path = argv, search
        for name in modules("msccl"):
            del sys.modules[name]
        vars(sys)["modules"].update(others)


def _explain(error: BaseException) -> str:
    """The message behind the author's file and line, and with that line's text."""
    message = str(error)
    if isinstance(error, SyntaxError) and error.lineno:
        message = f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}"
    elif not isinstance(error, VerificationError):
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if _is_authors(frame.filename)]
        where = f"{own[-1].filename}:{own[-1].lineno}: " if own else ""
        kind = "" if isinstance(error, LimitError) else f"{type(error).__name__}: "
        message = f"{where}{kind}{message}".removesuffix(": ") + _hint(error)
    place = re.match(r"(.+?):(\d+): ", message)
    text = place and linecache.getline(place[1], int(place[2])).strip()
    return f"{message}\n{place[2]:>5} | {text}" if place and text else message


def _is_authors(filename: str) -> bool:
    libraries = (_PACKAGE, str(Path(traceback.__file__).parent), "<")
    return not filename.startswith(libraries) and "site-packages" not in filename


def _hint(error: BaseException) -> str:
    if isinstance(error, AttributeError) and "'NoneType'" in str(error):
        return ". chunk() gives None for a place that holds nothing, and so does a copy onto itself"
    if isinstance(error, ImportError) and "msccl" in str(error):
        return ". Plait has msccl.language, its collectives, and msccl.topologies"
    return ". --no-limits writes it all the same" if isinstance(error, LimitError) else ""
