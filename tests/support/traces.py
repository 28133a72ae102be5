"""What the file of PLAIT_TRACE shows to have gone through Plait."""

import json
from collections import Counter


def calls_in(path, rank=0):
    """How often each of a rank's calls succeeded, by text such as "all_reduce(float32[8], sum)"."""
    events = [e for e in json.loads(path.read_text()) if e["ph"] == "X" and e["pid"] == rank + 1]
    return Counter(e["args"]["call"] for e in events if not e["args"].get("failed"))
