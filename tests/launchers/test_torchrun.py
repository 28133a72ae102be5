"""torchrun on several nodes. tests/runtime/test_startup.py has it on one, without namespaces."""

import pytest

from tests.launchers.programs import EXAMPLES, add_docker0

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
