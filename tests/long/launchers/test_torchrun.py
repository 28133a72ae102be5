"""torchrun on several nodes. test_startup.py has it on one, without namespaces."""

import pytest

from tests.support.programs import EXAMPLES, add_docker0

pytestmark = pytest.mark.slow


def test_the_example_on_two_nodes_with_debians_host_names(cluster, programs, tmp_path):
    nodes = []
    for name in ("first", "second"):
        (table := tmp_path / name).write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        nodes.append(cluster.container(name, mounts={"/etc/hosts": table}))
    with open(tmp_path / "second", "a") as table:
        table.write(f"{nodes[0].address()} first\n")
    add_docker0(*nodes)
    command = [EXAMPLES / "torchrun.sh", "--nnodes=2", "--master-addr=first"]
    agents = [programs.start(node, *command, f"--node-rank={n}") for n, node in enumerate(nodes)]
    said = [agent.finish() for agent in agents]
    assert "4 ranks, 2 of them here, sum to 10" in said[0]


_RESTARTING = """
import os, pathlib, sys, time, plait
mark = pathlib.Path(sys.argv[1])
is_first = not mark.exists()
plait.init().barrier()
if is_first and os.environ["RANK"] == "1":
    mark.touch()
    os._exit(1)
time.sleep(100 * is_first)
print("met again after", os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


def test_agents_that_count_restarts_differently(cluster, programs, tmp_path):
    (table := tmp_path / "hosts").write_text("127.0.0.1 localhost host\n")
    host = cluster.container("host", mounts={"/etc/hosts": table})
    (script := tmp_path / "script.py").write_text(_RESTARTING)
    options = "--nnodes=2 --max-restarts=1 --rdzv-backend=c10d --rdzv-endpoint=localhost:29400"
    command = ["torchrun", *options.split(), "--rdzv-id=job", script, tmp_path / "mark"]
    agents = [programs.start(host, *command) for _ in range(2)]
    said = "".join(agent.finish() for agent in agents)
    assert "met again after 0" in said and "met again after 1" in said
