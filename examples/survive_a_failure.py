"""Data-parallel training that goes on when ranks die, with no checkpoint and no restart.

    plait run -n 4 examples/survive_a_failure.py
    plait run -n 4 --keep-going examples/survive_a_failure.py --kill 0 --at 120

Both end with the same loss. A step's batch does not depend on the number of ranks, so the survivors
take the steps that all would have taken. You may also kill any rank yourself.
"""

import argparse
import os
import signal

import numpy as np

import plait

SAMPLES, FEATURES, BATCH, LEARNING_RATE = 4096, 64, 256, 0.1


def make_data():
    random = np.random.default_rng(0)
    x = random.normal(size=(SAMPLES, FEATURES))
    return x, x @ random.normal(size=FEATURES) + random.normal(size=SAMPLES) > 0


def take_step(comm, step, weights, x, y):
    """Logistic regression. A failed all-reduce spoils only its `out`, so a step can be repeated."""
    batch = np.random.default_rng(step).integers(SAMPLES, size=BATCH)
    mine = batch[comm.rank :: comm.size]
    errors = 1 / (1 + np.exp(-x[mine] @ weights)) - y[mine]
    total = comm.all_reduce(errors @ x[mine], out=np.empty_like(weights))
    return weights - LEARNING_RATE / BATCH * total


def recover(comm, step, weights):
    """The failed call may have returned on some ranks, so all follow one that is furthest on."""
    while True:
        comm = comm.shrink()
        try:
            states = comm.all_gather_object((step, weights))
        except plait.PeerLostError:  # Another has died meanwhile.
            continue
        return comm, *max(states, key=lambda state: state[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--kill", type=int, metavar="RANK", help="this rank kills itself")
    parser.add_argument("--at", type=int, default=120, metavar="STEP", help="before this step")
    options = parser.parse_args()

    comm = plait.init()
    if options.kill is not None and options.kill not in range(comm.size):
        parser.error(f"--kill must be a rank from 0 to {comm.size - 1}")
    is_doomed = comm.rank == options.kill  # Ranks get new numbers when the communicator shrinks.
    x, y = make_data()
    step, weights = 0, np.zeros(FEATURES)

    def report():
        loss = np.logaddexp(0, np.where(y, -1, 1) * (x @ weights)).mean()
        print(f"step {step} on {comm.size} ranks: loss {loss:.12f}", flush=True)

    while True:
        if is_doomed and options.at <= step < options.steps:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            if step >= options.steps:
                comm.barrier()  # No rank leaves while another still lacks the last step.
                break
            step, weights = step + 1, take_step(comm, step, weights, x, y)
        except plait.PeerLostError as error:
            comm, step, weights = recover(comm, step, weights)
            if comm.rank == 0:
                print(f"{error}\n{comm.size} ranks go on from step {step}", flush=True)
        if comm.rank == 0 and step % 50 == 0 and step < options.steps:
            report()
    report()


if __name__ == "__main__":
    main()
