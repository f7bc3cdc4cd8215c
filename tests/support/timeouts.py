"""A pytest plugin that extends pytest-timeout: a timeout kills all child processes, and cleanup has a timeout too."""

import signal
from contextlib import suppress

import psutil
import pytest

from tests.support.executors import end_jobs
from tests.support.launching import get_descendants


def kill_descendants():
    processes = get_descendants()
    end_jobs()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.hookimpl(wrapper=True)
def pytest_timeout_set_timer(settings):
    result = yield
    raise_timeout = signal.getsignal(signal.SIGALRM)

    def handle_alarm(signal_number, frame):
        __tracebackhide__ = True
        try:
            raise_timeout(signal_number, frame)  # returns under a debugger
        except pytest.fail.Exception:
            kill_descendants()  # before the stack unwinds, because `__exit__` may wait for them
            raise

    if settings.method == "signal":
        signal.signal(signal.SIGALRM, handle_alarm)
        signal.setitimer(signal.ITIMER_REAL, settings.timeout, settings.timeout)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_exception_interact():
    """pytest-timeout cancels the timer after any failure, which would leave the fixtures' teardown without one."""
    handler, (_, timeout) = signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)
    result = yield
    if timeout:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, timeout, timeout)
    return result
