"""The user's own key, by which hosts that share a home folder know each other."""

import codecs
import os
import stat
from contextlib import suppress
from pathlib import Path

_MIN_BYTES = 32
_MAX_BYTES = 4096


def path() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    return Path(folder if os.path.isabs(folder) else os.path.expanduser("~/.config"), "plait/key")


def load() -> bytes:
    """Makes the key if there is none. Raises OSError if there is none that only this user knows."""
    if not (file := path()).is_absolute():
        raise OSError("this user has no home folder")
    try:
        return _read(file)
    except FileNotFoundError:
        _create(file)
        return _read(file)


def _read(file: Path) -> bytes:
    with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as opened:  # A pipe would block.
        facts = os.fstat(opened.fileno())
        if facts.st_uid != os.geteuid() or not stat.S_ISREG(facts.st_mode):
            raise OSError("it is not a file of this user's")
        if facts.st_mode & 0o077:
            raise OSError("other users have access to it, so they may know the key")
        key = opened.read(_MAX_BYTES).removeprefix(codecs.BOM_UTF8).strip()
    if len(key) < _MIN_BYTES:
        raise OSError(f"it has fewer than {_MIN_BYTES} characters, so delete it")
    return key


def _create(file: Path) -> None:
    """Ranks on many hosts may race here. A link appears whole, and for one of them only."""
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = file.with_name(f"key-{os.urandom(8).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as opened:
            print(os.urandom(32).hex(), file=opened, flush=True)
            os.fsync(opened)
        with suppress(FileExistsError):
            os.link(draft, file)
    finally:
        draft.unlink(missing_ok=True)
