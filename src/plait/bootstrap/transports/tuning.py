"""Which measured times a job plans with. Rank 0 reads its table for all, so that they agree."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from plait.bootstrap import schema
from plait.planner.tuning import Timings, is_entry, layout_of, read_table, table_path, timings_for
from plait.settings import Settings
from plait.topology import Topology, discovery

# The latest layouts, above all of the job's own size. They travel in a message of bounded length.
_MOST = 24

is_offer = schema.either(
    lambda value: value == {},
    schema.record({"entries": schema.list_of(is_entry), "processor": schema.is_text}),
)


def offer(settings: Settings, ranks: int) -> dict[str, Any]:
    """The entries that may turn out to fit a job of this size, or a group within it.

    A table is never worth a job.
    """
    path, entries = table_path(settings.tuning), []
    # Most users have no table, and a home that cannot be searched gives no sign of one.
    if path and (settings.tuning or os.path.exists(path)):
        try:
            entries = read_table(path)
        except (OSError, ValueError) as error:
            cause = f"{path}: {error.strerror}" if isinstance(error, OSError) else error
            warnings.warn_explicit(f"{cause}. Plait goes on untuned", UserWarning, "plait", 0)
    sizes = range(ranks + 1)
    entries = [entry for entry in entries if entry["layout"].get("ranks") in sizes]
    entries = sorted(entries, key=lambda entry: entry["layout"]["ranks"] == ranks)[-_MOST:]
    return {"entries": entries, "processor": discovery.processor()} if entries else {}


def accept(offered: Mapping[str, Any], topology: Topology) -> dict[str, Timings]:
    """By collective."""
    if not offered:
        return {}
    return timings_for(offered["entries"], layout_of(topology, offered["processor"]))
