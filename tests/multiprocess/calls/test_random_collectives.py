"""Random collectives, types, layouts and lengths against NumPy."""

import zlib

import numpy as np
import pytest

import plait
from plait.language.collectives import COLLECTIVES
from tests.multiprocess import libfabric
from tests.multiprocess.cases import check_call
from tests.support import job
from tests.unit.compiler.programs import random_algorithm

SETTINGS = {
    "automatic": {},
    "ll": {"PLAIT_PROTOCOL": "ll"},
    "ll128": {"PLAIT_PROTOCOL": "ll128", "PLAIT_CHANNELS": "2"},
    "simple": {"PLAIT_PROTOCOL": "simple", "PLAIT_CHANNELS": "1"},
    "channels": {"PLAIT_PROTOCOL": "simple", "PLAIT_CHANNELS": "3"},
    "tcp": job.TCP,
    "fabric": job.FABRIC,
    "mixed": job.two_hosts,
}


def every_algorithm(comm, label, rounds):
    for collective in COLLECTIVES:
        for name in (None, *plait.algorithms.names(collective)):
            exact = name in (None, "one_shot", "two_shot", "direct")
            for turn in range(rounds):
                seed = zlib.crc32(f"{label} {comm.size} {collective} {name} {turn}".encode())
                check_call(comm, seed, collective, name, exact_integer_average=exact)


def jobs():
    """Two and three ranks have every setting, and the counts from five on share them out.

    One and four have every other setting. Only a soak has the rest.
    """
    for size in range(1, 9):
        stride = 4 if size > 4 else 1 if size in (2, 3) else 2
        for number, label in enumerate(SETTINGS):
            marks = [pytest.mark.slow] * (size > 3)
            marks += [pytest.mark.soak] * bool((size + 1 - number) % stride)
            yield pytest.param(size, label, marks=marks)


@pytest.mark.parametrize(("size", "label"), list(jobs()))
def test_random_calls_with_every_algorithm_forced(size, label, soak):
    if label == "fabric":
        libfabric.require()
    rounds = (5 if size < 4 else 2) * soak
    job.run(size, every_algorithm, label, rounds, env=SETTINGS[label], deadline=120 * soak)


def pulling(rank, rounds):
    job.pull_regardless()
    comm = plait.init()
    x = np.arange(300_000)
    assert np.array_equal(comm.reduce_scatter(x), 3 * np.split(x, 3)[rank])
    every_algorithm(comm, "pulling", rounds)


def test_random_calls_that_read_private_memory(soak):
    job.run(3, pulling, 12 * soak, init=False, deadline=120 * soak)


def made_up_algorithms(comm, first, count):
    for seed in range(first, first + count):
        algorithm = random_algorithm(seed, comm.size)
        root = seed % comm.size if algorithm.collective.has_root else 0
        schedule = plait.compile(algorithm, comm.size, root=root)
        for turn in range(3):
            check_call(comm, 3 * seed + turn, algorithm.collective.name, schedule, root)


@pytest.mark.parametrize(
    ("size", "label"), [(2, "simple"), (3, "automatic"), (4, "mixed"), (5, "simple")]
)
def test_random_algorithms_of_a_user(size, label, soak):
    env = SETTINGS[label]
    job.run(size, made_up_algorithms, size << 20, 25 * soak, env=env, deadline=120 * soak)
