"""srun, on a Slurm cluster of two containers."""

import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from plait.bootstrap.launchers import slurm
from testbed import hosts
from tests.long.launchers.test_mpirun import debians_mpich, needs_mpi4py
from tests.support.programs import EXAMPLES, RANK, Programs, add_docker0, need
from tests.support.shell import wait_until

_CONFIGURATION = """
ClusterName=test
SlurmctldHost=node01({first})
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
NodeName=node01 NodeAddr={first} CPUs=8
NodeName=node02 NodeAddr={second} CPUs=8
NodeName=nameless NodeAddr={third} CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def site():
    for program in ("srun", "slurmd", "slurmctld", "munged"):
        need(program, "slurmd, slurmctld, slurm-client and munge")
    with tempfile.TemporaryDirectory() as name, hosts.Cluster() as cluster:
        folder, nodes = Path(name), {}
        folder.chmod(0o755)
        for node in ("node01", "node02", "nameless"):
            (folder / node).mkdir()
            (table := folder / node / "hosts").write_text(f"127.0.1.1 {node}\n")
            nodes[node] = cluster.container(node, mounts={"/etc/hosts": table, "/run": None})
        first, second, third = (place.address() for place in nodes.values())
        with open(folder / "node02/hosts", "a") as table:
            table.write(f"{first} node01\n")
        add_docker0(*nodes.values())
        (key := folder / "key").write_bytes(os.urandom(128))
        key.chmod(0o600)
        text = _CONFIGURATION.format(folder=folder, first=first, second=second, third=third)
        (folder / "slurm.conf").write_text(text)
        with Programs(SLURM_CONF=str(folder / "slurm.conf")) as programs:
            _start_daemons(programs, nodes, key)
            yield SimpleNamespace(programs=programs, head=nodes["node01"], folder=folder)


def _start_daemons(programs, nodes, key):
    for place in nodes.values():
        programs.run(place, "mkdir", "/run/munge")
        files = ["--seed-file=/run/munge/seed", "--log-file=/run/munge/log", f"--key-file={key}"]
        programs.run(place, "munged", "--force", *files)  # It ends with its container.
    programs.start(nodes["node01"], "slurmctld", "-D")
    for name, place in nodes.items():
        programs.start(place, "slurmd", "-D", "-N", name)
    asking = ["sh", "-c", "sinfo -h -N -o %t || true"]
    wait_until(lambda: programs.run(nodes["node01"], *asking).split() == ["idle"] * 3, pause=0.1)


def srun(site, options, steps, **variables):
    return site.programs.start(
        site.head, "srun", *options.split(), *RANK, *steps.split(), **variables
    )


@pytest.mark.slow
def test_the_example(site):
    output = site.folder / "output"
    options = [f"--chdir={EXAMPLES}", f"--output={output}", "--nodelist=node01,node02"]
    site.programs.run(site.head, "sbatch", *options, EXAMPLES / "slurm.sh")
    wait_until(lambda: not site.programs.run(site.head, "squeue", "--noheader"), pause=0.1)
    assert "4 ranks, 2 of them here, sum to 10" in output.read_text()


@pytest.mark.slow
def test_two_jobs_on_one_node_stay_apart_and_inside(site):
    jobs = [srun(site, "-n2 -w node02", "init init inside", JOB=name) for name in "ab"]
    assert [each.finish().count("done 2/2 2/2") for each in jobs] == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    ["-w nameless,node02", "-m arbitrary -w node02,node01"],
)
def test_other_ways_to_start_a_step(site, options):
    assert srun(site, f"-n2 {options}", "init init").finish().count("done 2/1 2/1") == 2


@pytest.mark.slow
def test_two_jobs_share_the_allowed_ports_with_encryption(site):
    settings = {"PLAIT_PORTS": "20000-20001", "PLAIT_ENCRYPT": "1"}
    options, steps = "-n2 -w node01,node02", "init init ports"
    jobs = [srun(site, options, steps, JOB=name, **settings) for name in "ab"]
    assert [each.finish().count("done 2/1 2/1") for each in jobs] == [2, 2]


@pytest.mark.slow
@needs_mpi4py
def test_mpi_can_start_after_plait(site):
    need("mpirun.mpich", "MPICH")
    step = srun(site, "-n2 --mpi=pmi2 -w node01", "init mpi init", **debians_mpich(site.folder))
    assert step.finish().count("done 2/2 mpi2 2/2") == 2


_INTRUDER = """
import os, plait
from plait.bootstrap.auth import munge
from plait.bootstrap.launchers import slurm
plait.init(rank=0, size=1), munge.seal(b"")
if os.environ["SLURM_PROCID"] == "1":
    import encodings.idna  # That user may be unable to read it.
    os.seteuid(65534)
try:
    plait.init(timeout=8)
except plait.PlaitError as error:
    os.write(1, f"{error}\\n".encode())
"""


@pytest.mark.slow
def test_another_user_who_knows_the_step_is_turned_away(site):
    command = ["srun", "-n2", "-w", "node01", sys.executable, "-c", _INTRUDER]
    said = site.programs.run(site.head, *command)
    assert "no secret in common with rank 1" in said and "turned away 1 caller" in said


@pytest.mark.slow
def test_munge_joins_nodes_that_have_no_key(site):
    step = srun(site, "-n2 -w node01,node02", "init", XDG_CONFIG_HOME="/run/config")
    assert step.finish().count("done 2/1") == 2
    site.programs.run(site.head, "test", "!", "-e", "/run/config")


@pytest.mark.slow
def test_the_rank_is_slurms_if_only_the_size_is_exported(site):
    assert srun(site, "-n2 -w node02", "init", WORLD_SIZE="2").finish().count("done 2/2") == 2


@pytest.mark.slow
def test_variables_that_would_make_each_task_a_world_of_one_are_named(site):
    said = srun(site, "-n2 -w node02", "init", RANK="0", WORLD_SIZE="1").finish(succeeds=False)
    assert "RANK=0 and WORLD_SIZE=1, but also SLURM_PROCID=" in said and "done" not in said


@pytest.mark.slow
def test_two_jobs_with_one_port_stay_apart(site):
    """Rank 0 of the one and rank 1 of the other come first."""
    where = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    jobs = [srun(site, "-n2 -w node02", f"late{n} init", JOB=str(n), **where) for n in (1, 0)]
    assert [each.finish().count("done 2/2") for each in jobs] == [2, 2]


@pytest.mark.parametrize(
    ("nodes", "names"),
    [
        ("solo", "solo"),
        ("gpu[08-10,15],login", "gpu08 gpu09 gpu10 gpu15 login"),
        ("r[1-2]n[9-10].ib", "r1n9.ib r1n10.ib r2n9.ib r2n10.ib"),
    ],
)
def test_node_lists_expand(nodes, names):
    assert slurm.expand(nodes) == names.split()


@pytest.mark.parametrize("nodes", ["", "a[1-", "a[x]", "a,,b"])
def test_a_bad_node_list_is_named(nodes):
    with pytest.raises(ValueError, match="SLURM_STEP_NODELIST"):
        slurm.expand(nodes)
