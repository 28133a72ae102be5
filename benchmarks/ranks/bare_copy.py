"""bare_copy.c as a library: what each of two ranks copies in a call that only moves data."""

import ctypes
from collections.abc import Callable

import numpy as np

from ranks.bare import KIB, Bare

ROOT = 0
CALLS = ("all_gather", "all_to_all", "broadcast", "gather", "scatter", "send")
# In the order of `enum Form`.
FORMS = ["staged", "non-temporal", "swapped", "read", "halves", "write"]
NOTHING = np.empty(0, np.float32)


def forms(nbytes: int) -> list[str]:
    """Those with a chance of being fastest at this size. A number is a slice's KiB."""
    if nbytes < 8 * KIB:
        return ["staged:8", "swapped:8"]
    slices = ["staged:8" if nbytes < 1024 * KIB else "non-temporal:128", "staged:32", "staged:128"]
    return [*slices, "swapped:32", "swapped:128", "read", "halves", "write"]


def move(
    sent: np.ndarray = NOTHING,
    received: np.ndarray = NOTHING,
    local: tuple[np.ndarray, np.ndarray] = (NOTHING, NOTHING),
) -> list[int]:
    """The fields of `Move`."""
    arrays = [sent, received, *local]
    return [x.ctypes.data for x in arrays] + [x.nbytes for x in arrays[:3]]


def moves(collective: str, rank: int, x: np.ndarray, out: np.ndarray) -> list[list[int]]:
    is_root, other = rank == ROOT, 1 - rank
    xs, outs = np.array_split(x, 2), np.array_split(out, 2)
    match collective:
        case "all_gather":
            return [move(x, outs[other], (x, outs[rank]))]
        case "all_to_all":
            return [move(xs[other], outs[other], (xs[rank], outs[rank]))]
        case "broadcast":
            return [move(x) if is_root else move(received=x)]
        case "gather":
            return [move(NOTHING, outs[other], (x, outs[rank])) if is_root else move(x)]
        case "scatter":
            return [move(xs[other], NOTHING, (xs[rank], out)) if is_root else move(received=out)]
    return [move(x), move(received=out)][:: 1 if is_root else -1]


class BareCopy(Bare):
    def __init__(self, rank: int, library: str, memory: str) -> None:
        super().__init__(rank, library, memory)
        pointer, integer, size = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
        self.code.bare_copy_shared_bytes.restype = size
        self.code.bare_copy_repeat.argtypes = [pointer, integer, integer, size, pointer, size, size]
        self.sides = self.map(self.code.bare_copy_shared_bytes())

    def call(self, collective: str, x: np.ndarray, out: np.ndarray, form: str) -> Callable:
        """The result takes a number of calls, which is one by default."""
        name, _, slice_kib = form.partition(":")
        table = np.array(moves(collective, self.rank, x, out), np.uintp)
        how = (self.sides.ctypes.data, self.rank, FORMS.index(name), int(slice_kib or 0) * KIB)
        run = self.code.bare_copy_repeat
        return lambda calls=1: run(*how, table.ctypes.data, len(table), calls)
