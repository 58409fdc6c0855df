"""Collects the figures that /metrics reports. No label takes its value from a request."""

from collections.abc import Callable

import prometheus_client as prometheus

from veizik.serve.answers.reply import Usage
from veizik.serve.pool.pool import Pool
from veizik.serve.pool.resident import Resident

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self, pool: Pool) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"veizik_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, read: Callable[[], float]) -> None:
            prometheus.Gauge(f"veizik_{name}", text, registry=registry).set_function(read)

        def histogram(name: str, text: str) -> prometheus.Histogram:
            return prometheus.Histogram(f"veizik_{name}", text, buckets=_SECONDS, registry=registry)

        self.requests = counter(
            "requests", "Requests; 499 is a client that left.", "route", "status"
        )
        loads = counter("model_loads", "Models loaded on demand.")
        restarts = counter("engine_restarts", "Times that the only model's engine was restarted.")
        pool.loader.on_load = (restarts if pool.pinned else loads).inc
        self._prompt = counter("prompt_tokens", "Prompt tokens of finished answers.")
        self._cached = counter("cached_prompt_tokens", "Prompt tokens that came from the cache.")
        self._completion = counter("completion_tokens", "Generated tokens of finished answers.")
        self.first_token = histogram("first_token_seconds", "Time to a stream's first token.")
        self.duration = histogram("request_seconds", "Time to the end of a finished answer.")

        def each(read: Callable[[Resident], int]) -> list[int]:
            return [read(resident) for resident in pool.loader.loaded] or [0]

        gauge("ready", "1 while requests are taken.", lambda: pool.refusal() is None)
        gauge("models_loaded", "Models in memory.", lambda: len(pool.loader.loaded))
        gauge("slots", "Answers that can be generated at once.", lambda: pool.slots)
        gauge(
            "slots_busy",
            "Answers that are being generated.",
            lambda: sum(each(lambda r: r.running)),
        )
        gauge("queued", "Answers that wait for a slot.", lambda: sum(each(lambda r: r.waiting)))
        gauge("requests_open", "Requests for an answer that are open.", lambda: pool.open)
        gauge(
            "context_tokens",
            "Tokens that a request may use.",
            lambda: max(each(lambda r: r.engine.context)),
        )
        gauge(
            "lease_expiry_timestamp_seconds",
            "When the lease expires unless it is renewed, or 0 if there is none.",
            lambda: getattr(pool.lease.held, "expires_at", 0),
        )
        gauge(
            "lease_grace_end_timestamp_seconds",
            "When the grace period ends and requests are refused, or 0 if there is no lease.",
            lambda: getattr(pool.lease.held, "grace_ends_at", 0),
        )

    def count(self, usage: Usage) -> None:
        self._prompt.inc(usage.prompt)
        self._cached.inc(usage.cached)
        self._completion.inc(usage.completion)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)
