"""Ray, on a cluster of two containers with one core each."""

import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from testbed import hosts
from tests.support.programs import EXAMPLES, Programs, add_docker0

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("ray"), reason="this needs Ray")]

_RAY = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
# What Ray's workers inherit where srun starts Ray.
_STALE = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}


@pytest.fixture(scope="module")
def drive():
    with tempfile.TemporaryDirectory() as folder, hosts.Cluster() as cluster:
        (table := Path(folder, "hosts")).touch()
        head, other = (cluster.container(name, mounts={"/etc/hosts": table}) for name in "ab")
        table.write_text(f"127.0.0.1 localhost\n{head.address()} a\n{other.address()} b\n")
        add_docker0(head, other)
        address = f"{head.address()}:6379"
        variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder, "HOME": folder}
        with Programs(**variables, RAY_AUTH_TOKEN=os.urandom(32).hex()) as programs:
            roles = (["--head", "--include-dashboard=false"], [f"--address={address}"])
            for node, role in zip((head, other), roles, strict=True):
                sizes = ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=80000000"]
                # Its daemons end with their container.
                programs.run(
                    node, *_RAY, *role, *sizes, f"--node-ip-address={node.address()}", **_STALE
                )
            yield lambda script: programs.run(head, sys.executable, script, RAY_ADDRESS=address)


def test_the_example(drive):
    assert "2 ranks, 1 of them here, sum to 3" in drive(EXAMPLES / "ray_actors.py")


def test_groups_stay_apart(drive):
    assert "all groups met" in drive(Path(__file__).with_name("ray_groups.py"))


def test_nodes_need_the_clusters_token_or_another_secret(drive):
    assert "closed without a secret" in drive(Path(__file__).with_name("ray_secrets.py"))


@pytest.mark.skipif(
    not all(map(find_spec, ["pyarrow", "pandas", "pydantic"])),
    reason="this takes a minute, and needs `pip install ray[train] pydantic`",
)
def test_ray_train(drive):
    assert "2 ranks, 1 of them here, sum to 3" in drive(EXAMPLES / "ray_train.py")
    assert "the workers met" in drive(Path(__file__).with_name("ray_plain_train.py"))
