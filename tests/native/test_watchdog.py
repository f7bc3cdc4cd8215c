"""The thread that polls NCCL's errors. Each scenario is a branch of `main` in watchdog_driver.c."""

import subprocess
from pathlib import Path

import pytest

from tests.support import builds

SCENARIOS = [
    "call_in_progress",
    "error_in_other_communicator",
    "error_during_blocking_call",
    "error_after_last_poll",
    "exit_during_abort",
    "exit_without_error",
]


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    executable = tmp_path_factory.mktemp("watchdog") / "driver"
    sources = (
        Path(__file__).with_name("watchdog_driver.c"),
        builds.SOURCES / "communicators.c",
        builds.SOURCES / "error.c",
    )
    builds.compile_c(*builds.STRICT, "-pthread", f"-I{builds.SOURCES}", *sources, "-o", executable)
    return executable


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(driver, scenario):
    result = subprocess.run([driver, scenario], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
