"""An exchange of small values, for Plait's own needs. native/bindings/objects has the calls."""

import json
from typing import Any

from plait import _native


def exchange(comm: _native.Communicator, name: str, value: object) -> Any:
    """Every rank's value. It goes as JSON, so that nothing is unpickled."""
    everyones = _native.exchange_bytes(comm, name, json.dumps(value).encode())
    return [json.loads(each.decode()) for each in everyones]
