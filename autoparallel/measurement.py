"""Measures a session: its latency compared with other runners, and each rank's memory and timeline."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict

from autoparallel.formats.values import Value
from autoparallel.runtime import Session, messages

_ROUND_COUNT = 5
_COOLDOWN_SECONDS = 0.1  # ONNX Runtime's threads spin for a while after their last step
_TRACED_STEP_COUNT = 5


@dataclass(frozen=True)
class TracedStep:
    start: int  # as measured by the client, in nanoseconds since the epoch
    end: int
    events: Sequence[Sequence[messages.Event]]  # by rank

    def get_time_fraction(self, rank: int, kind: str) -> float:
        duration = sum(end - start for event_kind, _, start, end in self.events[rank] if event_kind == kind)
        return duration / (self.end - self.start)


def measure_latencies(runners: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Return each runner's step times over about `seconds`. They alternate, so that a busy host affects all equally."""
    times: list[list[float]] = [[] for _ in runners]
    for _ in range(_ROUND_COUNT):
        for run_step, step_times in zip(runners, times):
            time.sleep(min(_COOLDOWN_SECONDS, seconds))
            deadline = time.perf_counter() + seconds / _ROUND_COUNT
            while True:
                start = time.perf_counter()
                run_step()
                step_times.append(time.perf_counter() - start)
                if start + step_times[-1] >= deadline:
                    break
    return times


def get_worker_statuses(session: Session) -> list[dict[str, Any]]:
    """Return the fields of each rank's `WorkerStatus`."""
    return [asdict(status) for status in session.executor.broadcast(messages.GetStatus())]


def trace_steps(session: Session, feeds: Mapping[str, Value]) -> list[TracedStep]:
    """Trace a few steps on all ranks, after one warm-up step."""
    spans = []
    for _ in range(1 + _TRACED_STEP_COUNT):
        start = time.time_ns()
        session.run_traced(feeds)
        spans.append((start, time.time_ns()))
    responses = session.executor.broadcast(messages.CollectTimelines())
    by_step = zip(*(response.steps[-len(spans) :] for response in responses))
    return [TracedStep(*span, list(events)) for span, events in zip(spans, by_step)][1:]


def get_median_time_fraction(steps: Sequence[TracedStep], rank: int, kind: str) -> float:
    return statistics.median(step.get_time_fraction(rank, kind) for step in steps)


def build_trace_document(steps: Sequence[TracedStep]) -> dict[str, Any]:
    """Return `steps` in the Trace Event Format, which Perfetto opens, with a track for the caller and each rank."""
    names = ["caller", *(f"rank {rank}" for rank in range(len(steps[0].events)))]
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": track, "tid": track, "args": {"name": name}}
        for track, name in enumerate(names, 1)
    ]
    for step in steps:
        for track, track_events in enumerate([[("step", "Session.run", step.start, step.end)], *step.events], 1):
            for kind, name, start, end in sorted(track_events, key=lambda event: (event[2], -event[3])):
                times = {"ts": (start - steps[0].start) / 1e3, "dur": (end - start) / 1e3}
                events.append({"ph": "X", "cat": kind, "name": name, "pid": track, "tid": track, **times})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
