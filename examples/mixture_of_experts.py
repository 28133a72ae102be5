"""A mixture-of-experts layer whose experts are spread over the ranks.

    python examples/mixture_of_experts.py                          # one rank
    plait run -n 4 examples/mixture_of_experts.py
    plait run -n 3 examples/mixture_of_experts.py --precision fp8

Each rank has its own tokens, and a router picks two experts for each. How many rows go to which
rank is known only then, and only to the sender. `all_to_all_dynamic` picks the rows by index and
tells the receivers their counts; `all_to_all_combine` brings the results back and adds them up.

The exit status is 1 if the result is too far from that of one process with all the experts.
"""

import argparse
import sys

import numpy as np

import plait

TOP = 2
# Of the relative RMS error. A row is rounded twice: on its way to the experts, and on its way back.
BOUNDS = {"exact": 1e-5, "bf16": 0.004, "int8": 0.012, "fp8": 0.05}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Expert:
    """A two-layer perceptron. Its weights depend on its number alone, whichever rank holds it."""

    def __init__(self, number, width, hidden):
        self.up = normal([1, number], width, hidden) / width**0.5
        self.down = normal([2, number], hidden, width) / hidden**0.5

    def __call__(self, x):
        return np.maximum(x @ self.up, 0) @ self.down


def route(x, router):
    """Each token's gate for each expert: a softmax over its best two, and zero for the others."""
    scores = x @ router
    np.put_along_axis(scores, scores.argsort(axis=1)[:, :-TOP], -np.inf, axis=1)
    gates = np.exp(scores - scores.max(axis=1, keepdims=True))
    return gates / gates.sum(axis=1, keepdims=True)


def expert_parallel(comm, x, gates, experts, precision):
    """The layer's output for our tokens, and how many rows each rank sent to our `experts`."""
    # Expert e is on rank e % size. A token goes to a rank once, even if both its experts are there.
    tokens = [np.flatnonzero(gates[:, peer :: comm.size].any(axis=1)) for peer in range(comm.size)]
    indices, sent = np.concatenate(tokens), [len(each) for each in tokens]

    # Room for the worst case, all of every rank's tokens. Only the rows in use travel.
    rows = np.empty((comm.size, *x.shape), x.dtype)
    row_gates = np.empty((comm.size, *gates.shape), gates.dtype)
    received = np.empty(comm.size, int)
    comm.all_to_all_dynamic(
        x, sent, indices=indices, out=rows, recv_counts=received, precision=precision
    )
    # Combining only adds, so the experts' ranks need the gates. They are small, and stay exact.
    comm.all_to_all_dynamic(
        gates, sent, indices=indices, out=row_gates, recv_counts=received, precision="exact"
    )

    in_use = np.arange(len(x)) < received[:, None]
    results = np.zeros_like(rows)
    for number, expert in experts.items():
        chosen = in_use & (row_gates[..., number] > 0)
        results[chosen] += row_gates[chosen, number, None] * expert(rows[chosen])

    # A token that went to two ranks is twice in `indices`, and gets the sum of both results.
    y = np.zeros_like(x)
    comm.all_to_all_combine(
        results, received, indices=indices, out=y, recv_counts=sent, precision=precision
    )
    return y, received


def single_process(x, gates, experts):
    """The layer by its definition."""
    return sum(gates[:, [number]] * expert(x) for number, expert in enumerate(experts))


def parse():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--precision", choices=BOUNDS, default="exact", help="of rows on the wire")
    parser.add_argument("--experts", type=int, default=8, help="on all ranks together")
    parser.add_argument("--tokens", type=int, default=64, help="on each rank")
    parser.add_argument("--width", type=int, default=256, help="of a token")
    parser.add_argument("--hidden", type=int, default=512, help="units in an expert")
    options = parser.parse_args()
    if options.experts < TOP or min(options.tokens, options.width, options.hidden) < 1:
        parser.error(f"give at least {TOP} --experts, and 1 for --tokens, --width and --hidden")
    return options


def main():
    options = parse()
    numbers, width, hidden = range(options.experts), options.width, options.hidden
    with plait.init() as comm:
        x = normal([3, comm.rank], options.tokens, width)
        gates = route(x, normal(0, width, options.experts) / width**0.5)
        ours = {n: Expert(n, width, hidden) for n in numbers[comm.rank :: comm.size]}
        y, received = expert_parallel(comm, x, gates, ours, options.precision)
        print(f"experts {list(ours)} got {received.tolist()} rows")

        expected = single_process(x, gates, (Expert(n, width, hidden) for n in numbers))
        wrong, whole = (comm.all_reduce(float(np.sum(a**2))) for a in (y - expected, expected))
        if comm.rank == 0:
            error, bound = (wrong / whole) ** 0.5 if wrong else 0, BOUNDS[options.precision]
            print(f"{options.precision}: error {error:.2e} against one process, bound {bound:g}")
            return 0 if error <= bound else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
