"""The server's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

LATENCY_BUCKETS = [0.001 * 2**power for power in range(18)]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "autoparallel_requests", "Inference requests, by their HTTP status.", ["model", "status"], registry=registry
        )
        self.latency = Histogram(
            "autoparallel_request_seconds",
            "Time from request to response.",
            ["model"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self.pending_requests = Gauge(
            "autoparallel_unanswered_requests", "Requests that are queued or running.", registry=registry
        )
        self.restarts = Gauge("autoparallel_restarts", "How often the ranks have restarted.", registry=registry)

    def record_request(self, model: str, status: int, seconds: float) -> None:
        self.requests.labels(model, status).inc()
        self.latency.labels(model).observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self.registry)
