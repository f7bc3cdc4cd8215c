import signal

import pytest

from tests.support.executors import end_jobs

pytest_plugins = ["tests.support.skips", "tests.support.timeouts"]


@pytest.fixture(autouse=True, scope="module")
def end_rank_processes():
    """A module starts and ends without the rank processes that `executors.py` keeps for reuse."""
    end_jobs()
    yield
    end_jobs()


def pytest_configure():
    """A shell starts a background job with SIGINT ignored, which the tests of Ctrl-C would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--all-layouts", action="store_true", help="validate every layout of every rule, not a sample")
