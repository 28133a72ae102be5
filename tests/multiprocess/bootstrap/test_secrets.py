"""A job is closed unless its owner opens it, whichever way its ranks meet."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import plait
from plait.bootstrap import deadline
from plait.bootstrap.acceptor import Acceptor
from plait.bootstrap.auth import keyfile
from plait.bootstrap.launchers import ancestors
from plait.bootstrap.rendezvous import direct, through_store
from plait.runtime import object_macs
from tests.multiprocess.bootstrap.test_startup import CheckedStore, FolderStore
from tests.support import job, startup_clock
from tests.support.network import note_binds
from tests.support.patching import patch
from tests.support.shell import wait_until

NOBODY = 65534
REMEDY = "\n    export PLAIT_TOKEN=$("


@pytest.fixture
def homes(tmp_path_factory):
    """The settings of a rank whose host has its own home folder."""
    folder = tmp_path_factory.mktemp("homes")
    return lambda host, **more: {"XDG_CONFIG_HOME": str(folder / str(host)), **more}


def joined(rank, store=None):
    """The job's size, or else the error."""
    patch(direct, "_REFUSAL_SECONDS", 60)
    try:
        with plait.init(store=store) as comm:
            return len(comm.all_gather_object(rank))
    except plait.PlaitError as error:
        return error


def refusing(ended, function, rank, *arguments):
    check = direct._check_refusals

    def check_late(server, authenticator):
        if all(ended[each].is_set() for each in server.missing):
            patch(direct, "_REFUSAL_SECONDS", 0)
            check(server, authenticator)

    patch(direct, "_check_refusals", check_late)
    found = function(rank, *arguments)
    ended[rank].set()
    return found


def refused(function=joined):
    """For one job. Rank 0 gives up as soon as every rank that it has not admitted has failed."""
    return partial(refusing, [job.event() for _ in range(4)], function)


def on_two_hosts(cluster, env, *arguments, function=joined, **options):
    first, second = cluster.host(), cluster.host()
    places, each = [first, first, second, second], job.together(4, function)
    return job.run(4, each, *arguments, init=False, places=places, env=env, **options)


def assert_refused(errors):
    for error in errors:
        assert isinstance(error, plait.MismatchError) and REMEDY in str(error), error
        assert error.ranks and set(error.ranks) <= {2, 3}


def test_a_shared_home_folder_is_enough(cluster, store, homes):
    assert on_two_hosts(cluster, homes("all"), store) == [4] * 4
    folder = os.path.join(homes("all")["XDG_CONFIG_HOME"], "plait")
    assert os.listdir(folder) == ["key"]
    assert stat.S_IMODE(os.stat(f"{folder}/key").st_mode) == 0o600


def test_hosts_with_no_secret_in_common_fail_on_all_ranks(cluster, store, homes):
    def env(rank):  # A rank that waited for its timeout would pass the job's deadline.
        return homes(rank // 2, PLAIT_TIMEOUT="600")

    assert_refused(on_two_hosts(cluster, env, store, function=refused()))


@pytest.mark.parametrize("setting", [{"PLAIT_TOKEN": "ours"}, {"PLAIT_TRUST_NETWORK": "1"}])
@pytest.mark.parametrize("store", ["star", "store"], indirect=True)
def test_a_setting_opens_a_job_if_all_ranks_have_it(cluster, store, homes, setting):
    assert on_two_hosts(cluster, lambda rank: homes(rank // 2) | setting, store) == [4] * 4
    for host in 0, 1:

        def env(rank, host=host):
            return homes(rank // 2) | (setting if rank // 2 == host else {})

        assert_refused(on_two_hosts(cluster, env, store, function=refused()))


def test_a_key_that_a_site_has_set_for_open_mpi_is_no_secret(cluster, homes):
    key = {"OMPI_MCA_orte_precondition_transports": "0123456789abcdef-0123456789abcdef"}
    assert_refused(on_two_hosts(cluster, lambda rank: homes(rank // 2) | key, function=refused()))


def test_tokens_that_differ_on_one_host_fail_on_all_ranks(store):
    def env(rank):
        return {"PLAIT_TOKEN": "ours" if rank < 2 else "theirs", "LOCAL_WORLD_SIZE": "3"}

    assert_refused(job.run(3, refused(), store, init=False, env=env))


def through_pytorch(rank):
    import torch.distributed as dist

    with pytest.raises(plait.PlaitError) as caught:
        dist.init_process_group("plait")
    return caught.value


@pytest.mark.slow
def test_pytorch_fails_on_all_ranks_without_waiting_for_its_timeout(cluster, homes):
    options = {"function": refused(through_pytorch), "preload": ("torch",), "deadline": 120}
    assert_refused(
        on_two_hosts(cluster, lambda rank: homes(rank // 2, PLAIT_TIMEOUT="600"), **options)
    )


def test_one_host_needs_no_home_folder(store):
    env = {"XDG_CONFIG_HOME": "/proc/nowhere"}
    assert job.run(2, joined, store, init=False, env=env) == [2, 2]


@pytest.mark.parametrize("shared", ["network", "directory"])
def test_containers_need_no_secret(cluster, store, homes, tmp_path, shared):
    host = cluster.host() if shared == "network" else None
    places = [cluster.container(network=host) for _ in range(2)]
    more = {} if host else {"PLAIT_SOCKET_DIR": str(tmp_path / "sockets")}
    seen = job.run(2, joined, store, init=False, places=places, env=lambda r: homes(r, **more))
    assert seen == [2, 2] and not os.path.exists(homes(0)["XDG_CONFIG_HOME"])


def after_a_stranger(process, store, gone, user):
    """Process 2 claims rank 1 before the real one comes."""
    bound = note_binds()
    os.environ.update(WORLD_SIZE="2", RANK=str(min(process, 1)))
    if process == 1:
        wait_until(gone.is_set)
    if process == 2 and user:
        import encodings.idna  # noqa: F401  That user may be unable to read these.

        from plait.bootstrap.auth import munge  # noqa: F401

        os.seteuid(user)
    found = joined(process, store)
    gone.set()
    return found, [host for host, _ in bound]


@pytest.mark.parametrize("local", ["", "2"])
def test_another_host_that_writes_the_store_opens_no_port(cluster, tmp_path, homes, local):
    """If the launcher has put all ranks on one host, not even the user's key helps it."""
    ours, theirs = cluster.host(), cluster.host()

    def run(process):
        return homes("all" if local else process, LOCAL_WORLD_SIZE=local)

    arguments = (CheckedStore(tmp_path), job.event(), None)
    places = [ours, ours, theirs]
    *members, (error, _) = job.run(
        3, as_if_launched, *arguments, init=False, places=places, env=run
    )
    assert members == [(2, [])] * 2
    assert ("not on the host" if local else "no secret in common") in str(error)


def as_if_launched(*arguments):
    """These ranks have entered their host after they were started."""
    patch(ancestors, "shares_launchers_network", lambda _: True)
    return after_a_stranger(*arguments)


def joined_as_if_launched(rank, store):
    patch(ancestors, "shares_launchers_network", lambda _: True)
    return joined(rank, store)


def test_a_token_opens_a_group_that_has_the_size_of_a_one_host_job(cluster, tmp_path):
    places, env = [cluster.host(), cluster.host()], {"LOCAL_WORLD_SIZE": "2", "PLAIT_TOKEN": "ours"}
    store = CheckedStore(tmp_path)
    assert job.run(2, joined_as_if_launched, store, init=False, places=places, env=env) == [2, 2]


def joined_after_a_new_address(rank, store, host):
    if rank:
        store.get("plait/root_info/1")
        host.configure("ip address add 10.99.0.1/24 dev eth0")
    return joined_as_if_launched(rank, store)


def test_a_host_whose_addresses_change_during_start_up_is_still_one(cluster, tmp_path):
    host, env = cluster.host(), {"LOCAL_WORLD_SIZE": "2"}
    arguments = (joined_after_a_new_address, FolderStore(tmp_path), host)
    assert job.run(2, *arguments, init=False, places=[host] * 2, env=env) == [2, 2]


def test_another_host_takes_no_place_at_the_port(cluster, homes):
    ours, theirs = cluster.host(), cluster.host()
    arguments, places = (None, job.event(), None), [ours, ours, theirs]
    seen = job.run(3, after_a_stranger, *arguments, init=False, places=places, env=homes)
    assert [seen[0][0], seen[1][0]] == [2, 2] and "no secret in common" in str(seen[2][0])


@pytest.mark.skipif(os.geteuid(), reason="only root can be another user")
def test_another_user_takes_no_place():
    seen = job.run(3, after_a_stranger, None, job.event(), NOBODY, init=False)
    assert [seen[0][0], seen[1][0]] == [2, 2] and "no secret in common" in str(seen[2][0])


class AlteringStore(CheckedStore):
    """As if someone put an address of theirs into each answer, to relay from there."""

    def get(self, key):
        value = json.loads(super().get(key))
        if key.startswith("plait/answer/") and value[3]:
            value[4].append("10.77.0.99")
        return json.dumps(value).encode()


def until_turned_away(rank, store, gone):
    acceptors, enter = [], Acceptor.__enter__
    patch(Acceptor, "__enter__", lambda self: acceptors.append(self) or enter(self))
    startup_clock.no_timeout(lambda: gone.is_set() or any(each.strangers for each in acceptors))
    found = joined(rank, store)
    gone.set()
    return found


def test_an_altered_root_info_admits_nobody(cluster, tmp_path):
    places, env = [cluster.host(), cluster.host()], {"PLAIT_TOKEN": "ours", "PLAIT_TIMEOUT": "1"}
    arguments = AlteringStore(tmp_path), job.event()
    seen = job.run(2, until_turned_away, *arguments, init=False, places=places, env=env)
    assert isinstance(seen[0], plait.StallError) and "turned away" in str(seen[0])
    assert isinstance(seen[1], plait.PlaitError)


def late_on_one_host(rank, store, overdue):
    bound = note_binds()
    if rank == 0:
        patch(deadline, "warning_delay", lambda _: 0.2)
        patch(deadline, "warn_of_wait", lambda _: overdue.set())
    if rank == 1:
        wait_until(overdue.is_set)
    with plait.init(store=store):
        return bound


def test_an_overdue_start_up_on_one_host_opens_no_port(tmp_path):
    seen = job.run(3, late_on_one_host, FolderStore(tmp_path), job.event(), init=False)
    assert seen == [[]] * 3


def of_two_jobs(process, store, gone):
    """Process 2 is rank 1 of another of Slurm's jobs, and comes first."""
    os.environ.update(WORLD_SIZE="2", RANK=str(min(process, 1)), SLURM_JOB_ID=str(process // 2))
    if process == 1:
        wait_until(gone.is_set)
    found = joined(process, store)
    gone.set()
    return found


def test_another_job_that_has_the_same_store_is_named(tmp_path):
    *members, error = job.run(3, of_two_jobs, CheckedStore(tmp_path), job.event(), init=False)
    assert members == [2, 2] and "SLURM_JOB_ID is '0' for it, and '1' here" in str(error)


def test_a_job_id_joins_ranks_from_several_of_slurms_jobs():
    def env(rank):
        return {"SLURM_JOB_ID": str(rank), "PLAIT_JOB_ID": "ours"}

    assert job.run(2, joined, init=False, env=env) == [2, 2]


def test_a_join_request_that_was_overwritten_is_posted_again(tmp_path):
    assert job.run(2, overwritten, CheckedStore(tmp_path), init=False) == [2, 2]


def overwritten(rank, store):
    patch(through_store, "_REPOST_SECONDS", 0.1)
    if not rank:
        store.get("plait/join_request/1")
        store.set("plait/join_request/1", b"null")
    return joined(rank, store)


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return os.mkdir, (self.file,)


def altering_pickles(comm, call, file, is_apart):
    """Rank 0's bytes differ from those that it has signed, as they would after the wire."""
    sign = object_macs.ObjectMacs.sign

    def altered(macs, subject, parts):
        return sign(macs, subject, [bytes(part).replace(b"altered", b"genuine") for part in parts])

    if not comm.rank:
        patch(object_macs.ObjectMacs, "sign", altered)
    value = None if comm.rank else [Trap(file), b"altered" * (10_000 if is_apart else 1)]
    calls = {
        "broadcast": lambda: comm.broadcast_object(value),
        "gather": lambda: comm.gather_object(value, 1),
        "all_gather": lambda: comm.all_gather_object(value, async_op=True),
        "scatter": lambda: comm.scatter_object([None, value]),
        "send": lambda: comm.recv_object() if comm.rank else comm.send_object(value, 1),
    }
    with pytest.raises(plait.PlaitError, match="an object from rank 0 was altered"):
        result = calls[call]()
        if comm.rank and call == "all_gather":
            result.wait()
        comm.all_reduce(np.ones(1))


@pytest.mark.parametrize("is_apart", [False, True])
@pytest.mark.parametrize("call", ["broadcast", "gather", "all_gather", "scatter", "send"])
def test_an_altered_pickle_is_not_loaded(tmp_path, call, is_apart):
    job.run(2, altering_pickles, call, str(tmp_path / "trap"), is_apart, env=job.TCP)
    assert not os.listdir(tmp_path)


def test_a_mac_holds_for_one_subject_and_one_key():
    macs, other = object_macs.ObjectMacs(b"key"), object_macs.ObjectMacs(b"other")
    code = macs.sign((0, 1), [b"data"])
    macs.check(1, (0, 1), [b"data"], code)
    for checker, subject in (macs, (0, 0)), (macs, (1, 1)), (other, (0, 1)):
        with pytest.raises(plait.MismatchError):
            checker.check(1, subject, [b"data"], code)


def repeating(comm):
    patch(object_macs.ObjectMacs, "next_serial", lambda *_: next(serials))
    serials, got = iter([1, 0, 3, 3]), []
    with pytest.raises(plait.PlaitError, match="an object from rank 0 has come twice"):
        for index in range(4):
            comm.send_object(index, 1) if comm.rank == 0 else got.append(comm.recv_object())
        comm.barrier()
    assert got == [0, 1, 2] * comm.rank


def test_a_message_is_loaded_only_once():
    job.run(2, repeating, env=job.TCP)


@pytest.fixture
def key(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "plait/key"


def test_ranks_that_race_to_make_the_key_get_the_same(key):
    with ThreadPoolExecutor(8) as pool:
        (made,) = set(pool.map(lambda _: keyfile.load(), range(8)))
    assert len(made) == 64 and os.listdir(key.parent) == ["key"]


def test_a_key_that_an_editor_has_saved_is_the_same(key):
    made = keyfile.load()
    key.write_bytes(b"\xef\xbb\xbf" + made + b"\r\n")
    assert keyfile.load() == made


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda key: key.chmod(0o640), "other users have access"),
        (lambda key: key.write_text("\n"), "fewer than 32"),
        (lambda key: (key.unlink(), os.mkfifo(key, 0o600)), "not a file"),
    ],
)
def test_a_key_that_others_may_know_is_not_used(key, spoil, cause):
    keyfile.load()
    spoil(key)
    with pytest.raises(OSError, match=cause):
        keyfile.load()
