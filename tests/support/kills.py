"""Kills a forked child before a chosen file operation."""

import os
import signal
import sys

_FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def run_and_kill(function, should_kill):
    """Run `function` until `should_kill(event, path)` holds for a file event. Return True if it was killed."""

    def watch(event, arguments):
        if event in _FILE_EVENTS and should_kill(event, str(arguments[0])):
            os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        try:
            sys.addaudithook(watch)
            function()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def make_step_trigger(step_index):
    steps = iter(range(step_index))
    return lambda event, path: next(steps, None) is None


def make_rename_trigger(suffix):
    return lambda event, path: event == "os.rename" and path.endswith(suffix)
