"""How ranks find each other, and the settings that they must share."""

import logging
import os
import socket
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import plait
from plait import settings
from plait.bootstrap import root_address
from tests.support import job, startup_clock


def sockets():
    links = (path for path in Path("/proc/self/fd").iterdir() if path.exists())
    return {target for target in map(os.readlink, links) if target.startswith("socket:")}


def world_of_one(rank):
    events, before = [], sockets()
    sys.addaudithook(lambda event, _: event.startswith("socket.") and events.append(event))
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    comm = plait.init()
    x = np.arange(6.0)
    assert (comm.rank, comm.size, comm.local_rank, comm.local_size) == (0, 1, 0, 1)
    assert comm.all_reduce(x, "avg") is x and comm.split(0).all_gather_object(1) == [1]
    copy = comm.all_to_all(x)
    assert copy.tolist() == list(range(6)) and not np.shares_memory(copy, x)
    assert (events, sockets()) == ([], before)


def test_a_world_of_one_opens_no_socket():
    job.run(1, world_of_one, init=False)


def place(comm):
    return comm.local_rank, comm.local_size, repr(comm).split(" of ")[1]


def test_host_ids_divide_a_job():
    places = job.run(5, place, env=job.two_hosts)
    assert [where[:2] for where in places] == [(0, 3), (1, 3), (0, 2), (1, 2), (2, 3)]
    assert places[0][2].startswith("5 ranks on 2 hosts")


def on_one_core(rank):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return repr(plait.init())


def test_ranks_know_when_they_share_a_core():
    assert "2 to a core" in job.run(2, on_one_core, init=False)[0]


class FolderStore:
    def __init__(self, folder):
        self.folder = folder

    def set(self, key, value):
        draft = self.folder / str(os.getpid())
        draft.write_bytes(value)
        draft.rename(self.folder / key.replace("/", " "))

    def get(self, key):
        while not (path := self.folder / key.replace("/", " ")).exists():
            time.sleep(0.005)
        return path.read_bytes()


class CheckedStore(FolderStore):
    def check(self, keys):
        return all((self.folder / key.replace("/", " ")).exists() for key in keys)


def through_a_store(rank, folder):
    del os.environ["MASTER_PORT"]
    store = FolderStore(folder)
    return [plait.init(rank=2 - rank, size=3, store=store).all_gather(rank).tolist() for _ in "ab"]


def test_any_store_serves_any_number_of_start_ups(tmp_path):
    assert job.run(3, through_a_store, tmp_path, init=False) == [[[2, 1, 0]] * 2] * 3


def beside_gloo(rank):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    first = plait.init()
    dist.init_process_group("gloo")
    assert first.all_reduce(1) == plait.init().all_reduce(1) == 2
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_init_works_before_and_after_pytorchs():
    job.run(2, beside_gloo, init=False, preload=("torch",))


@pytest.mark.slow
def test_torchrun(shell):
    script = shell.script("import plait; print(f'sum {plait.init(timeout=60).all_reduce(21)}')")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    shell.deadline = 120
    with root_address.reserve() as port:
        where = ["--master-addr=127.0.0.1", f"--master-port={port.getsockname()[1]}"]
        done = shell.run(*where, script, program=torchrun, text=True)
    assert (done.returncode, done.stdout.count("sum 42")) == (0, 2), done.stderr


def failed_start(rank, absent=None, **arguments):
    if rank == absent:
        return None
    with pytest.raises(plait.PlaitError) as caught:
        plait.init(**arguments)
    return caught.value


def without_rank_2(rank, admitted):
    startup_clock.set_once_admitted(admitted, 1)
    startup_clock.no_timeout(until=admitted.is_set)
    startup_clock.long_roll_calls()
    return failed_start(rank, 2, timeout=0.3)


def test_start_up_names_the_missing_rank():
    errors = job.run(3, without_rank_2, job.event(), init=False)
    assert [(type(error), error.ranks) for error in errors[:2]] == [(plait.StallError, [2])] * 2


def test_ranks_must_agree_on_the_size():
    errors = job.run(2, failed_start, init=False, env=lambda rank: {"WORLD_SIZE": str(2 + rank)})
    assert all("rank 1 has a world size of 3" in str(error) for error in errors)


def test_ranks_must_agree_on_settings():
    def env(rank):
        return {"PLAIT_PROTOCOL": "ll" * (rank == 1)}

    for error in job.run(3, failed_start, init=False, env=env):
        assert isinstance(error, plait.MismatchError) and error.ranks == [1]
        assert "PLAIT_PROTOCOL\n  ranks 0, 2  not set\n  rank 1      ll" in str(error)


def test_forced_shared_memory_is_not_replaced_in_silence():
    errors = job.run(3, failed_start, init=False, env=lambda rank: job.SHM | job.two_hosts(rank))
    assert "rank 2 cannot share memory with rank 0" in str(errors[0])


def test_a_taken_port_is_named(no_launcher, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(holder.getsockname()[1]))
        with pytest.raises(plait.PlaitError, match=r"MASTER_PORT=.*in use"):
            plait.init(rank=0, size=2)


def test_a_rank_under_mpirun_is_no_world_of_one(no_launcher, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="2 ranks need a place to meet"):
        plait.init()


@pytest.mark.parametrize("name", ["PMI_RANK", "PALS_RANKID", "ALPS_APP_PE"])
def test_a_rank_of_a_launcher_that_hides_the_size_is_no_world_of_one(
    no_launcher, monkeypatch, name
):
    monkeypatch.setenv(name, "0")
    with pytest.raises(ValueError, match=f"{name} shows that a launcher"):
        plait.init()
    plait.init(rank=0, size=1).close()


_SLURM = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2"
_MPI = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE"


@pytest.mark.parametrize(
    ("outer", "inner", "found"),
    [
        ("RANK=3 WORLD_SIZE=4", f"{_MPI}=2", "(0, 2)"),
        (_SLURM, "RANK=5 WORLD_SIZE=8", "(5, 8)"),
        (_SLURM, "RANK=0 WORLD_SIZE=1 ROLE_RANK=0", "(0, 1)"),
        (_SLURM, f"{_MPI}=1", "(0, 1)"),
        (_SLURM, "WORLD_SIZE=8", "(None, 8)"),
        (_SLURM, "RANK=0 WORLD_SIZE=1", "but also SLURM_PROCID=1"),
        ("RANK=3 WORLD_SIZE=4", f"{_MPI}=1", "but also RANK=3"),
        ("PALS_RANKID=1", "RANK=0 WORLD_SIZE=1", "but also PALS_RANKID=1"),
        ("RANK=0 WORLD_SIZE=1", "PMI_PORT=a:1 PMI_ID=1", "but also PMI_ID=1"),
        ("PALS_RANKID=0", "RANK=0 WORLD_SIZE=1", "(0, 1)"),
        ("RANK=0 WORLD_SIZE=1", "MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2", "(1, 2)"),
    ],
)
def test_the_inner_launcher_counts_unless_it_is_in_doubt(shell, outer, inner, found):
    code = "from plait.bootstrap.launchers.environment import launchers_place as p; print(p())"
    command = ["env", *outer.split(), "sh", "-c", f'{inner} "$@" 2>&1; true', "sh"]
    said = shell.run(sys.executable, "-c", code, program=command, text=True).stdout
    assert found in said.splitlines()[-1]


def test_a_programs_defaults_make_no_world_of_one(shell):
    code = "import os, plait; os.environ.update(RANK='0', WORLD_SIZE='1'); plait.init()"
    command = ["env", *f"{_MPI}=2".split(), sys.executable, "-c", code]
    done = shell.run(program=command, text=True)
    assert "but also OMPI_COMM_WORLD_RANK=0" in done.stderr


def spawned_by_a_task(rank):
    import torch.distributed as dist

    dist.init_process_group("plait")
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    os.environ.update(SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="2")
    with pytest.raises(ValueError, match="the framework's group has 3 ranks"):
        plait.init()
    os.environ.update(SLURM_STEP_NUM_TASKS="1")
    with plait.init() as comm:
        return comm.all_gather(comm.rank).tolist()


@pytest.mark.slow
def test_ranks_that_a_launchers_process_spawns_are_no_worlds_of_one():
    assert job.run(3, spawned_by_a_task, init=False, preload=("torch",)) == [[0, 1, 2]] * 3


def under_a_fake_group(_):
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    return plait.init().size


@pytest.mark.slow
def test_a_fake_group_is_no_job():
    assert job.run(1, under_a_fake_group, init=False, preload=("torch",)) == [1]


def through_a_subclass(rank, folder):
    import torch.distributed as dist

    files, counts = FolderStore(folder), Counter()

    class Least(dist.Store):
        def set(self, key, value):
            files.set(key, value if isinstance(value, bytes) else value.encode())

        def get(self, key):
            return files.get(key)

        def add(self, key, amount):
            counts[key] += amount
            return counts[key]

        def wait(self, keys, timeout=None):
            list(map(files.get, keys))

    store = Least()
    assert plait.init(store=store).all_reduce(1) == 2
    for _ in range(2):
        dist.init_process_group("plait", store=store, rank=rank, world_size=2)
        dist.barrier()
        dist.destroy_process_group()


@pytest.mark.slow
def test_a_subclass_of_pytorchs_store_needs_no_check(tmp_path):
    job.run(2, through_a_subclass, tmp_path, init=False, preload=("torch",))


@pytest.mark.parametrize(
    ("name", "value", "listed"),
    [
        ("PLAIT_TIMEOUT", "soon", "positive number"),
        ("PLAIT_TIMEOUT", "nan", "positive number"),
        ("PLAIT_PROTOCOL", "fast", "ll, ll128 or simple"),
        ("PLAIT_CHANNELS", "17", "1 to 16"),
        ("PLAIT_ALGORITHM", "broadcast=ring", "broadcast: direct, binomial"),
    ],
)
def test_a_bad_setting_lists_the_good_values(name, value, listed):
    with pytest.raises(ValueError, match=f"{name} is '{value}'.*{listed}"):
        settings.read_settings({name: value})


def test_an_unknown_setting_suggests_the_nearest():
    with pytest.warns(UserWarning, match="PLAIT_TIMOUT is not a setting.*PLAIT_TIMEOUT"):
        assert settings.read_settings({"PLAIT_TIMOUT": "5"}).timeout == 600


@pytest.mark.parametrize("service", ["PLAIT", "PLAIT_JOB"])
def test_the_variables_of_a_kubernetes_service_are_not_taken_for_settings(service, recwarn):
    names = ["SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_STORE", "PORT", "PORT_29500_TCP_ADDR"]
    settings.read_settings({f"{service}_{name}": "1" for name in names})
    assert not recwarn
    with pytest.warns(UserWarning, match=f"{service}_PORT is not a setting"):
        settings.read_settings({f"{service}_PORT": "1"})


def test_forced_choices_reach_the_plans(no_launcher, monkeypatch, caplog):
    monkeypatch.setenv("PLAIT_ALGORITHM", " Ring, broadcast=binomial")
    monkeypatch.setenv("PLAIT_CHANNELS", "3")
    monkeypatch.setenv("PLAIT_DEBUG", "1")
    with caplog.at_level(logging.DEBUG, "plait"), plait.init() as comm:
        for call in (comm.all_reduce, comm.broadcast, comm.gather):
            call(np.ones(3))
    chosen = [message.split(": ")[-1] for message in caplog.messages[1:]]
    assert chosen == [f"{name} (simple) on 3 channel(s)" for name in ("ring", "binomial", "direct")]


class Impatient:
    """A store whose `get` does not wait."""

    def __init__(self, folder, raises):
        self.folder, self.raises = folder, raises

    def set(self, key, value):
        (draft := self.folder / str(os.getpid())).write_bytes(value)
        draft.rename(self.folder / key.replace("/", "-"))

    def get(self, key):
        if (path := self.folder / key.replace("/", "-")).exists():
            return path.read_bytes()
        if self.raises:
            raise KeyError(key)


def through_an_impatient_store(rank, store):
    time.sleep(0.3 * (rank == 0))
    return plait.init(store=store).all_reduce(1)


@pytest.mark.parametrize("raises", [False, True])
def test_a_store_need_not_block(tmp_path, raises):
    assert job.run(2, through_an_impatient_store, Impatient(tmp_path, raises), init=False) == [2, 2]
