"""The progress output of `train`. A closed pipe or terminal must not end the command before it has saved its work."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from time import monotonic
from typing import Any, TextIO, cast

LOGGED_STEP_COUNT = 100
"""The approximate number of steps that are logged in a long run."""


class GuardedStream:
    """Wraps a text stream. After the first failed write it sets `has_failed` and discards all output."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.has_failed = False

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            self.has_failed = True
            with open(os.devnull, "w") as sink:  # also for the flush at exit
                os.dup2(sink.fileno(), self._stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def guard_output() -> Iterator[GuardedStream]:
    """Make writes to stdout and stderr unable to raise. Yield stdout."""
    with open(os.devnull, "w") as sink:  # for a stream that was closed before the process started, and is None
        stdout, stderr = GuardedStream(sys.stdout or sink), GuardedStream(sys.stderr or sink)
        with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, stderr)):
            yield stdout


@contextmanager
def show_progress(initial_step: int, step_count: int) -> Iterator[Callable[[int, float], None]]:
    """Yield a function that reports a step's loss: as a line, and on a terminal in a bar below the lines."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, last_time = Console(highlight=False), monotonic()
    interval = math.ceil(max(step_count, 1) / LOGGED_STEP_COUNT)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Training", total=step_count, completed=initial_step)

        def report_step(step: int, loss: float) -> None:
            nonlocal last_time
            seconds, last_time = monotonic() - last_time, monotonic()
            bar.update(task, completed=step, description=f"loss {loss:.4f}")
            if step % interval == 0 or step in (initial_step + 1, step_count):
                console.print(f"step {step} of {step_count}: loss {loss:.6g}, {seconds:.2f} s")

        yield report_step
