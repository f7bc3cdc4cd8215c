import signal
import threading

import highspy
import pytest

from autoparallel.errors import AutoParallelError
from autoparallel.planner.cost.model import Cost
from autoparallel.planner.search import highs, solver


def solve_binary_choice():
    problem = solver.Problem(exact=False, prefers_few_collectives=False)
    problem.require_one_of([problem.add_variable(Cost(2)), problem.add_variable(Cost(1))])
    return problem.solve(float("inf"), 0).tolist()


def run_user_solver(threads):
    user_solver = highspy.Highs()
    user_solver.setOptionValue("output_flag", False)
    user_solver.setOptionValue("threads", threads)
    user_solver.addConstr(user_solver.addVariable(0, 1) <= 1)
    return user_solver.run()


def test_user_can_run_highs_with_other_thread_count():
    for threads in (4, 4):
        assert run_user_solver(threads) == highspy.HighsStatus.kOk
        assert solve_binary_choice() == [False, True]


def test_solver_failure_reports_status(monkeypatch):
    monkeypatch.setattr(highs, "_OPTIONS", {**highs._OPTIONS, "time_limit": 0.0, "presolve": "off"})
    with pytest.raises(AutoParallelError, match=r"HiGHS: .*Time limit"):
        solve_binary_choice()


def test_near_tie_prefers_less_traffic_to_fewer_collectives():
    problem = solver.Problem(exact=False, prefers_few_collectives=True)
    problem.require_one_of(
        [problem.add_variable(Cost(100, 2, traffic=500)), problem.add_variable(Cost(103, 20, traffic=5))]
    )
    assert problem.solve(float("inf"), 0).tolist() == [False, True]


def test_signal_interrupts_wait_for_solver():
    release, canceled = threading.Event(), threading.Event()

    def interrupt_and_wait():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release.wait()

    with pytest.raises(KeyboardInterrupt):
        highs._run_in_thread(interrupt_and_wait, canceled)
    release.set()
    assert canceled.is_set()
