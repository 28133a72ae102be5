"""The guest's two Soft-RoCE devices, and jobs on them."""

from pathlib import Path

from tests.support import job

VERBS = {"PLAIT_TRANSPORT": "fabric", "FI_PROVIDER": "verbs"}
DEVICES = ("rxe0", "rxe1")
MTU = 4096

# An emulated processor is many times slower than a real one.
DEADLINE = 280


def run(size, function, *arguments, env=VERBS, **options):
    return job.run(size, function, *arguments, env=env, deadline=DEADLINE, **options)


def packets_received():
    """By each device, since it was made."""
    counters = "/sys/class/infiniband/{}/ports/1/hw_counters"
    for device in DEVICES:
        Path(counters.format(device), "lifespan").write_text("0")  # Or Linux keeps old values.
    return [int(Path(counters.format(device), "rcvd_pkts").read_text()) for device in DEVICES]
