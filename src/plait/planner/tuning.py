"""Measured times, which the planner prefers to its model, and the file that keeps them."""

import json
import math
import os
import stat
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.topology import Topology

_FORMAT, _VERSION = "plait tuning", 1
_LONGEST_FILE = 16 << 20


@dataclass(frozen=True, eq=False)
class Timings:
    """One collective on one layout: each choice's microseconds for blocks of each length.

    A time is None where the choice was so slow that it was not measured.
    """

    lengths: list[int]
    times: Mapping[str, list[float | None]]

    def time(self, choice: str, block_bytes: int) -> float | None:
        """In nanoseconds: linear between two lengths, and in proportion beyond the last."""
        lengths, times = self.lengths, self.times.get(choice)
        # Far from what was measured, the model knows better.
        if times is None or not (
            lengths[0] <= max(4 * block_bytes, 64) and self._covers(block_bytes)
        ):
            return None
        above = min(bisect_left(lengths, block_bytes), len(lengths) - 1)
        below = above - (above > 0 and block_bytes < lengths[above])
        low, high = times[below], times[above]
        if low is None or high is None:
            return None
        if below == above:
            return 1e3 * high * max(block_bytes / lengths[above], 1)
        share = (block_bytes - lengths[below]) / (lengths[above] - lengths[below])
        return 1e3 * (low + (high - low) * share)

    def followed_by(self, older: "Timings | None") -> "Timings":
        """These, and the older times for longer blocks."""
        if older is None or older.lengths[-1] <= self.lengths[-1]:
            return self
        kept = bisect_right(older.lengths, self.lengths[-1])
        unknown: list[float | None] = [None] * len(older.lengths)
        times = {
            name: row + older.times.get(name, unknown)[kept:] for name, row in self.times.items()
        }
        return Timings(self.lengths + older.lengths[kept:], times)

    def _covers(self, block_bytes: int) -> bool:
        """Once a call takes milliseconds, its time is in proportion to its length."""
        lasts = (times[-1] or math.inf for times in self.times.values())
        return block_bytes <= self.lengths[-1] or min(lasts) > 1000


def layout_of(topology: Topology, processor: str) -> dict[str, object]:
    """All that must be the same for measured times to hold."""
    kind, speed, interfaces, virtual, encrypted, _ = topology.network
    layout: dict[str, object] = {
        "ranks": topology.ranks,
        "hosts": list(topology.hosts),
        "nodes": list(topology.nodes),
        "crowding": round(topology.crowding, 2),
        "processor": processor,
    }
    if len(topology.members) > 1:
        rate = "loopback" if speed == math.inf else speed
        layout["network"] = {
            "kind": kind,
            "speed": rate,
            "interfaces": interfaces,
            "virtual": virtual,
        } | ({"encrypted": True} if encrypted else {})
    return layout


def table_path(setting: str) -> Path | None:
    """From the value of PLAIT_TUNING."""
    if setting:
        return None if setting.lower() == "off" else Path(os.path.expanduser(setting))
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "plait", "tuning.json")


def read_table(path: Path) -> list[Any]:
    """The file's entries, each a layout with its collectives. Raises OSError or ValueError."""
    if not stat.S_ISREG(path.stat().st_mode):  # A pipe would block, and a device be replaced.
        raise ValueError(f"{path} is no tuning table: it is not a regular file")
    with path.open("rb") as file:
        contents = file.read(_LONGEST_FILE + 1)
    if len(contents) > _LONGEST_FILE:
        raise ValueError(f"{path} is no tuning table: it is longer than {_LONGEST_FILE >> 20} MiB")
    if not contents.strip():
        return []
    try:
        document = json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is no tuning table: {error}") from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f'{path} is no tuning table: it does not say "format": "{_FORMAT}"')
    if (version := document.get("version")) != _VERSION:
        raise ValueError(f"{path} has version {version!r}, and this Plait reads version {_VERSION}")
    entries = document.get("entries")
    if not isinstance(entries, list):
        raise ValueError(f"{path} is damaged: it has no list of entries")
    for number, entry in enumerate(entries, 1):
        if not is_entry(entry):
            raise ValueError(f"{path} is damaged: entry {number} is not a layout with its times")
    return entries


def timings_for(entries: list[Any], layout: Mapping[str, object]) -> dict[str, Timings]:
    """By collective."""
    return {
        collective: Timings(measured["block_bytes"], measured["microseconds"])
        for entry in entries
        if entry["layout"] == layout
        for collective, measured in entry["collectives"].items()
    }


def update_table(path: Path, layout: Mapping[str, object], new: Mapping[str, Timings]) -> None:
    """Other layouts, collectives and lengths stay. A reader sees the old file or the new, whole."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        _lock(folder)
        entries = read_table(path) if path.exists() else []
        old = timings_for(entries, layout)
        merged = old | {name: timings.followed_by(old.get(name)) for name, timings in new.items()}
        collectives = {
            name: {"block_bytes": timings.lengths, "microseconds": timings.times}
            for name, timings in merged.items()
        }
        entries = [entry for entry in entries if entry["layout"] != layout]
        entries.append({"layout": layout, "collectives": collectives})
        lines = ",\n".join(map(json.dumps, entries))
        draft.write_text(
            f'{{"format": "{_FORMAT}", "version": {_VERSION}, "entries": [\n{lines}\n]}}\n'
        )
        if path.exists():
            os.chmod(draft, stat.S_IMODE(os.stat(path).st_mode))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
        os.close(folder)


def _lock(folder: int) -> None:
    """So that two jobs that finish together both keep their entries. Not every file system can."""
    import fcntl  # Windows has none, and the planner must load there.

    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
    except OSError:
        return


def is_entry(entry: Any) -> bool:
    try:
        return isinstance(entry["layout"], dict) and all(
            _are_timings(measured["block_bytes"], measured["microseconds"])
            for measured in entry["collectives"].values()
        )
    except (TypeError, KeyError, AttributeError):
        return False


def _are_timings(lengths: Any, times: Any) -> bool:
    rising = lengths == sorted(set(lengths)) and all(
        type(n) is int and 0 < n < 1 << 62 for n in lengths
    )
    return (
        bool(lengths)
        and rising
        and all(
            isinstance(row, list)
            and len(row) == len(lengths)
            and all(t is None or 0 < t < 1e15 for t in row)
            for row in times.values()
        )
    )
