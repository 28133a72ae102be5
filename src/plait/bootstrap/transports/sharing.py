"""Finds a pool of connections that all ranks of a start-up are in already."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from plait.bootstrap import schema

# A rank's number in a pool, and the number and record of the context that it has reserved there.
Member = tuple[int, int, int]

# A rank's pools by name, each with the rank's Member there.
Offers = Mapping[str, list[int]]

MAX_OFFERS = 16


class Shared(NamedTuple):
    pool: str  # Its name.
    members: list[Member]  # By rank.


def is_offer(value: object) -> bool:
    is_member = schema.list_of(schema.whole(0, 1 << 63))
    return isinstance(value, dict) and all(
        is_member(member) and len(member) == 3 for member in value.values()
    )


def find_shared(offers: list[Mapping[str, Any]]) -> Shared | None:
    """Every rank finds the same."""
    for name in offers[0]:
        members = [tuple(offer[name]) for offer in offers if name in offer]
        if len({member[0] for member in members}) == len(offers):
            return Shared(name, members)
    return None
