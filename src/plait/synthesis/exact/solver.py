"""OR-Tools: loading it, and running CP-SAT so that it is repeatable and can be interrupted."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

from plait.synthesis.errors import OutOfTime

if TYPE_CHECKING:
    from ortools.sat.python.cp_model import CpModel, CpSolver, CpSolverStatus

_POLL_SECONDS = 0.05


def require_solver() -> None:
    try:
        import ortools.sat.python.cp_model  # noqa: F401
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "exact synthesis needs OR-Tools: install it with `pip install 'plait[synthesis]'`",
            name="ortools",
        ) from error


def check_deadline(deadline: float) -> None:
    if time.monotonic() >= deadline:
        raise OutOfTime("the time limit has passed")


def run(model: "CpModel", effort: float, deadline: float) -> "tuple[CpSolver, CpSolverStatus]":
    """`effort` is in the solver's count of work, roughly seconds but the same in every run."""
    from ortools.sat.python.cp_model import CpSolver

    solver = CpSolver()
    solver.parameters.num_workers = 1  # Several would race, and the winner would vary.
    solver.parameters.linearization_level = 2  # Most proofs need the clauses in the LP relaxation.
    solver.parameters.max_deterministic_time = effort
    solver.parameters.random_seed = int(effort).bit_length()  # A longer try takes a new path.
    solver.parameters.catch_sigint_signal = False  # It would swallow Ctrl-C.
    # Python handles signals only on the main thread, and only between calls.
    with ThreadPoolExecutor(1) as pool:
        status = pool.submit(solver.solve, model)
        try:
            while not status.done() and time.monotonic() < deadline:
                wait([status], _POLL_SECONDS)
        finally:
            while not status.done():  # A request made before the search has begun is lost.
                solver.stop_search()
                wait([status], _POLL_SECONDS)
    return solver, status.result()
