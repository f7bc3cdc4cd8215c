"""The Prometheus metrics of text generation."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from autoparallel.generation import Engine
from autoparallel.serving.metrics import LATENCY_BUCKETS


class GenerationMetrics:
    def __init__(self, engine: Engine, registry: CollectorRegistry) -> None:
        self.first_token_latency = Histogram(
            "autoparallel_first_token_seconds",
            "Time from a request to its first token.",
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self.generated_tokens = Counter("autoparallel_generated_tokens_total", "Generated tokens.", registry=registry)
        self.prompt_tokens = Counter("autoparallel_prompt_tokens_total", "Tokens of prompts.", registry=registry)
        self.cached_prompt_tokens = Counter(
            "autoparallel_cached_prompt_tokens_total",
            "Tokens of prompts that were found in the cache.",
            registry=registry,
        )
        capacity = engine.max_sequences * engine.max_length
        for name, description, get_value in (
            ("autoparallel_running_sequences", "Sequences that share the steps.", lambda: engine.status.running_count),
            ("autoparallel_waiting_sequences", "Sequences that wait for a slot.", lambda: engine.status.waiting_count),
            ("autoparallel_cache_tokens", "Tokens in the cache.", lambda: engine.status.cached_token_count),
            ("autoparallel_cache_capacity_tokens", "The product of max_sequences and max_length.", lambda: capacity),
        ):
            Gauge(name, description, registry=registry).set_function(get_value)
