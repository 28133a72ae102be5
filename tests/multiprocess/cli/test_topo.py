"""`plait topo`, and the report behind it."""

import json
import os

import pytest

from plait.runtime.survey import as_text, survey
from plait.topology import discovery
from testbed import hosts
from tests.support import job
from tests.support.shell import PLAIT


def test_alone_it_shows_this_machine(shell):
    done = shell.run("topo")
    text = done.stdout.decode()
    assert (done.returncode, done.stderr) == (0, b"")
    assert text.startswith("Host 0: rank 0\n") and "Transports" not in text
    assert os.uname().nodename in text and discovery.processor() in text


def test_json_has_every_rank_and_every_pair(shell):
    done = shell.run("topo", "--ranks", 3, "--json", env=job.TCP)
    report = json.loads(done.stdout, parse_constant=pytest.fail)
    route = {"transport": "tcp", "passed_over": {"shm": "PLAIT_TRANSPORT is tcp"}}
    for rank, peers in zip(report["ranks"], ([1, 2], [0, 2], [0, 1]), strict=True):
        assert rank["routes"] == [{"peers": peers} | route]
        assert set(rank["cores"]) <= os.sched_getaffinity(0)
    assert report["network"]["loopback"]


def test_in_a_launchers_job_one_rank_reports(shell):
    done = shell.run("run", "-n", 2, "--no-label", "-m", "plait", "topo")
    assert (done.returncode, done.stdout.count(b"Host 0: ranks 0-1\n")) == (0, 1)


@pytest.mark.parametrize(
    ("ranks", "env", "message"),
    [(0, {}, b"at least one rank"), (2, {"PLAIT_TRANSPORT": "post"}, b"PLAIT_TRANSPORT is 'post'")],
)
def test_a_wrong_call_is_one_line(shell, ranks, env, message):
    done = shell.run("topo", "--ranks", ranks, env=env)
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (2, b"", 1)
    assert message in done.stderr


def test_a_hosts_name_stays_text(shell):
    with hosts.Cluster() as cluster:
        host = cluster.host("[red]a[/b]\x1b[2J\rb")
        done = shell.run("topo", program=[*host.prefix(), *PLAIT])
    assert rb"[red]a[/b]\x1b[2J\rb" in done.stdout
    assert b"eth0, 10 Gbit/s: " + host.address().encode() in done.stdout


def test_hosts_and_containers_are_shown_with_the_reasons_for_their_transports():
    with hosts.Cluster() as cluster:
        a, b = cluster.host("a"), cluster.host("b")
        places = [*(cluster.container(name, network=a) for name in ("x", "y")), b]
        first, *others = job.run(3, survey, places=places)
    assert others == [first, first]
    lines = as_text(first).splitlines()
    headings = [line for line in lines if line.startswith("Host")]
    assert headings == ["Host 0: rank 0", "Host 0: rank 1", "Host 1: rank 2"]
    assert [line.split()[1] for line in lines if line.startswith("  name")] == ["x", "y", "b"]
    transports = "\n".join(lines[lines.index("Transports") :])
    assert "shm: shared memory\n    within each host\n    not pull: the kernel" in transports
    assert "between hosts\n    not shm: they share neither a network namespace" in transports
    assert lines[-1] == "Network: 1 interface a host, 10 Gbit/s, all within one machine"


def made_up(host_of, transport):
    """The text for ranks on hosts like this one, where `transport(rank, peer)` joins them."""
    ranks, machine = [], discovery.describe()
    for rank, host in enumerate(host_of):
        ways = {}
        for peer in set(range(len(host_of))) - {rank}:
            ways.setdefault(transport(rank, peer), []).append(peer)
        routes = [{"peers": ways[way], "transport": way, "passed_over": {}} for way in ways]
        own = {"rank": rank, "host": host, "interfaces": [], "in_use": [], "routes": routes}
        ranks.append(machine | own)
    return as_text({"summary": "", "network": None, "ranks": ranks})


def test_64_ranks_fit_on_a_page():
    text = made_up([r // 8 for r in range(64)], lambda a, b: "shm" if a // 8 == b // 8 else "tcp")
    assert "Host 7: ranks 56-63" in text and text.count("Hardware of hosts 0-7") == 1
    assert text.endswith(
        "  shm: shared memory\n    within each host\n  tcp: TCP\n    between hosts"
    )
    assert len(text.splitlines()) < 70


def test_pairs_without_a_pattern_are_listed_in_blocks():
    def transport(a, b):
        if max(a, b) < 3 or (a, b) == (3, 4):
            return "pull"
        return "shm" if max(a, b) < 5 else "tcp"

    assert made_up([0] * 5 + [1] * 2, transport).split("Transports\n")[1].splitlines() == [
        "  pull: shared memory, and peers' arrays read in place",
        "    among ranks 0-2",
        "    from rank 3 to rank 4",
        "  shm: shared memory",
        "    from ranks 0-2 to ranks 3-4",
        "    from rank 3 to ranks 0-2",
        "    from rank 4 to ranks 0-3",
        "  tcp: TCP",
        "    from ranks 0-4 to ranks 5-6",
        "    from ranks 5-6 to ranks 0-6",
    ]
    apart = made_up([0, 0, 1, 1, 2], lambda a, b: "fabric" if {a // 2, b // 2} == {0, 1} else "tcp")
    assert "fabric: libfabric\n    between ranks 0-1 and ranks 2-3\n  tcp" in apart
