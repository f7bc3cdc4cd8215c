"""Runs HiGHS with a deterministic work limit, on a separate thread so that a signal can interrupt the wait."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import highspy
import numpy as np

from autoparallel.errors import AutoParallelError
from autoparallel.sharding import Array

# The limits count iterations and not seconds, so a plan does not depend on the machine. They are untuned.
MAX_BRANCHES = 100
WORK_LIMIT = 200_000
"""The limit on constraint rows times interrupt callbacks. HiGHS calls back once per round of cutting planes."""
MIN_CALLBACKS = 8
MAX_ROUNDINGS = 100
ACCEPTABLE_GAP = 0.01
"""A solution within this fraction of the lower bound is accepted without further work."""
ROUNDING_MIN_ROWS = 10_000
"""From this many rows on, rounding is tried before branching. It is 4 times as fast on a Llama-8B training step."""

THREAD_NAME = "solver"  # the CLI does not wait for threads with this name at exit

_OPTIONS: Mapping[str, bool | float] = {
    "output_flag": False,
    "threads": 1,
    "mip_rel_gap": 1e-6,
    # The relaxation is nearly tight, so branching finds the optimum long before any of these would help.
    "mip_allow_restart": False,
    "mip_detect_symmetry": False,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_root_reduced_cost": False,
}

type _Choices = Sequence[Sequence[int]]
_Status = highspy.HighsModelStatus
_LIMIT_REACHED = (_Status.kSolutionLimit, _Status.kInterrupt)
_NO_SOLUTION = (_Status.kInfeasible, _Status.kUnboundedOrInfeasible)  # every variable is bounded
_INTEGRAL = 1 - 1e-6


class SolverResult(NamedTuple):
    solution: Array | None  # which variables are 1
    gap: float = 0  # the relative optimality gap


def minimize(program: highspy.HighsLp, choices: _Choices, start: Array | None, exact: bool) -> SolverResult:
    """Solve the 0-1 `program`.

    Args:
        program: The linear relaxation.
        choices: Groups of variables of which exactly one is 1. If these are integral, so are all other variables.
        start: A feasible solution to start from, or None.
        exact: Ignore the work limits.
    """
    rounds_first = not exact and program.num_row_ >= ROUNDING_MIN_ROWS
    get_rounded = cache(partial(_solve_by_rounding, program, choices))
    if rounds_first and get_rounded().solution is not None and get_rounded().gap < ACCEPTABLE_GAP:
        return get_rounded()
    solver = _create_solver(program)
    integral = np.concatenate(choices).astype(np.int32)
    solver.changeColsIntegrality(len(integral), integral, np.ones(len(integral), np.uint8))
    if start is not None:
        solver.setSolution(len(start), np.arange(len(start), dtype=np.int32), start.astype(float))
    if not exact:
        solver.setOptionValue("mip_max_nodes", MAX_BRANCHES)
    status = _run(solver, np.inf if exact else max(WORK_LIMIT // max(program.num_row_, 1), MIN_CALLBACKS))
    if status in _NO_SOLUTION:
        return SolverResult(None)
    if status == _Status.kOptimal:
        return SolverResult(_get_values(solver) > 0.5)
    if status not in _LIMIT_REACHED:
        raise build_solver_error(f"it ended with the status '{solver.modelStatusToString(status)}'")
    info, costs = solver.getInfo(), np.array(program.col_cost_)
    incumbent = _get_values(solver) > 0.5 if info.primal_solution_status == highspy.kSolutionStatusFeasible else start
    is_close = incumbent is not None and info.mip_gap < ACCEPTABLE_GAP
    solutions = [mask for mask in (incumbent, None if is_close else get_rounded().solution) if mask is not None]
    best = min(solutions, key=costs.__matmul__, default=None)
    return SolverResult(best, 1 if best is None else 1 - max(info.mip_dual_bound, 0) / max(costs @ best, 1e-12))


def _solve_by_rounding(program: highspy.HighsLp, choices: _Choices) -> SolverResult:
    """Solve the relaxation repeatedly. Each round fixes a quarter of the fractional choices, those nearest 1 first."""
    solver, fixed, lower_bound = _create_solver(program), list[int](), np.inf
    for _ in range(MAX_ROUNDINGS):
        if _run(solver, np.inf) != _Status.kOptimal:
            if not fixed:
                return SolverResult(None)
            keep_count = len(fixed) // 2
            if keep_count:
                _set_bounds(solver, fixed[keep_count:], 0, 1)  # unfix half of the last batch of variables
            else:
                _set_bounds(solver, fixed, 0, 0)  # this single variable is infeasible at 1
            fixed = fixed[:keep_count]
            continue
        values, objective = _get_values(solver), solver.getInfo().objective_function_value
        lower_bound = min(lower_bound, objective)
        largest = (max(variables, key=values.__getitem__) for variables in choices)
        fractional = [index for index in largest if values[index] < _INTEGRAL]
        fractional.sort(key=lambda index: -values[index])
        if not fractional:
            return SolverResult(values > 0.5, 1 - lower_bound / objective if objective > 0 else 0)
        fixed = fractional[: len(fractional) // 4 + 1]
        _set_bounds(solver, fixed, 1, 1)
    return SolverResult(None)


def _set_bounds(solver: highspy.Highs, variables: Sequence[int], lower: float, upper: float) -> None:
    count, indices = len(variables), np.array(variables, np.int32)
    solver.changeColsBounds(count, indices, np.full(count, lower, float), np.full(count, upper, float))


def _create_solver(program: highspy.HighsLp) -> highspy.Highs:
    solver = highspy.Highs()  # type: ignore[no-untyped-call]
    for option, value in _OPTIONS.items():
        solver.setOptionValue(option, value)
    if solver.passModel(program) == highspy.HighsStatus.kError:
        raise build_solver_error("it rejected the problem")
    return solver


def _get_values(solver: highspy.Highs) -> Array:
    return np.array(solver.getSolution().col_value)


def _run(solver: highspy.Highs, max_callbacks: float) -> highspy.HighsModelStatus:
    """Run `solver` on a new thread, so that Python handles signals and HiGHS does not share the user's thread pool."""
    canceled = threading.Event()

    def check_interrupt(event: Any) -> None:
        nonlocal max_callbacks
        max_callbacks -= 1
        if max_callbacks < 0 or canceled.is_set():
            event.interrupt()

    def run_solver() -> None:
        solver.run()
        highspy.Highs.resetGlobalScheduler(True)

    solver.cbMipInterrupt.subscribe(check_interrupt)
    _run_in_thread(run_solver, canceled)
    solver.cbMipInterrupt.unsubscribe(check_interrupt)
    return solver.getModelStatus()


def _run_in_thread(function: Callable[[], None], canceled: threading.Event) -> None:
    executor = ThreadPoolExecutor(1, THREAD_NAME)
    try:
        executor.submit(function).result()
    except BaseException:
        canceled.set()
        raise
    finally:
        executor.shutdown(wait=not canceled.is_set())


def build_solver_error(cause: str) -> AutoParallelError:
    return AutoParallelError(
        f"The search for layouts failed in its solver, HiGHS: {cause}.\n"
        "Check the values in the cluster file and the dims, or plan without a search, with `--plan propagate`."
    )
