"""The sections that sweep the communicator's calls, beside MPI or Plait's own plainest form."""

from argparse import Namespace

from harness.interleave import paired
from harness.peers import MPI
from harness.report import Figure, Result
from harness.sweep import Cell, gains, of_group, sweep, tabulate
from ranks.sweep import asynchronous, calls, objects, strided

WORST, MEAN = 1.2, 2.0  # Times as fast as the best MPI.
EXCESS_MICROSECONDS, EXCESS_SHARE = 0.3, 0.1  # Waiting at once may add the greater of these.


def excess(cell: Cell) -> Figure:
    name = f"Waiting at once, beyond the blocking call ({cell})"
    if EXCESS_SHARE * cell.plain.median <= EXCESS_MICROSECONDS:
        more = paired(lambda time, plain: time - plain, cell.plait, cell.plain)
        return Figure(name, more, "at most", EXCESS_MICROSECONDS, "µs")
    more = paired(lambda time, plain: 100 * (time / plain - 1), cell.plait, cell.plain)
    return Figure(name, more, "at most", 100 * EXCESS_SHARE, "%")


def asynchronous_calls(options: Namespace) -> list[Result]:
    cells = sweep(options, "sweep.asynchronous", asynchronous.CASES, MPI)
    sums, messages = (of_group(cells, name) for name in (asynchronous.SUMS, asynchronous.MESSAGES))
    waited = tabulate("Asynchronous calls on float32, 2 ranks", sums + messages, plain="blocking")
    waited.figures += gains(options, sums, WORST, MEAN) + gains(options, messages, 1.0, 1.5)
    waited.figures += [excess(cell) for cell in sums if cell.name == asynchronous.AT_ONCE]
    title = "What an asynchronous all-reduce adds to a computation on the same core"
    overlapped = of_group(cells, asynchronous.OVERLAP)
    beside = tabulate(title, overlapped, plain="blocking", ratios=False)
    return [result for result in (waited, beside) if result.rows]


def scalars_and_objects(options: Namespace) -> Result:
    cells = sweep(options, "sweep.objects", objects.CASES, MPI)
    result = tabulate("Scalars and objects, 2 ranks", cells)
    result.figures += gains(options, cells, WORST, MEAN)
    return result


def strided_arrays(options: Namespace) -> Result:
    cells = sweep(options, "sweep.strided", strided.CASES, MPI)
    result = tabulate("Float32 arrays that are not contiguous, 2 ranks", cells, plain="dense")
    result.figures += gains(options, cells, WORST, MEAN)
    return result


def other_forms(options: Namespace) -> Result:
    cells = sweep(options, "sweep.calls", calls.CASES, MPI)
    result = tabulate("The communicator's other forms, float32, 2 ranks", cells)
    result.figures += gains(options, cells, 1.0, 1.5)
    return result
