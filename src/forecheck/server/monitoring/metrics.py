"""The Prometheus metrics at `/metrics`. Counts are raw, and ratios are left to the query."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from forecheck import Stats
from forecheck.server.state.model_pool import ModelPool
from forecheck.server.state.queue import AnswerQueue

_BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, models: ModelPool, queue: AnswerQueue) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]  # `_created` would double the series.
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_StatusCollector(models, queue))

        def counter(name: str, help_text: str, *labels: str) -> Counter:
            return Counter(name, help_text, labels, "forecheck", registry=registry)

        def seconds(name: str, help_text: str, *labels: str) -> Histogram:
            return Histogram(name, help_text, labels, "forecheck", unit="seconds", registry=registry, buckets=_BUCKETS)

        self.requests = counter("requests", "HTTP requests. 499 is a client that left first.", "route", "status")
        self.request_seconds = seconds("request", "From a request's arrival to its last byte.", "route")
        self.first_token_seconds = seconds("first_token", "From a request's arrival to an answer's first token.")
        self._queue_seconds = seconds("queue", "An answer's wait for a place in the batch.")
        self._prefill_seconds = seconds("prefill", "From that place to the first token.")
        self._token_seconds = seconds("token", "An answer's mean time for each token after the first.")
        self._answers = counter("answers", "Answers, by how they ended.", "ending")
        self._prompt = counter("prompt_tokens", "Prompt tokens of finished answers and embeddings.", "model")
        self._cached = counter("cached_tokens", "Those of them that came from the cache.", "model")
        self._generated = counter("generated_tokens", "Tokens of finished answers.", "model")
        by_guess = ("model", "source", "position")
        self._drafted = counter("drafted_tokens", "Guesses checked. Position 0 is the first.", *by_guess)
        self._accepted = counter("accepted_tokens", "Guesses kept.", *by_guess)

    def answer_finished(self, model: str, stats: Stats, reason: str) -> None:
        self._answers.labels(reason).inc()
        self._prompt.labels(model).inc(stats.prompt_tokens)
        self._cached.labels(model).inc(stats.cached_tokens)
        self._generated.labels(model).inc(stats.generated_tokens)
        self._queue_seconds.observe(stats.queue_seconds)
        self._prefill_seconds.observe(stats.prefill_seconds)
        if stats.generated_tokens > 1:
            self._token_seconds.observe(stats.decode_seconds / (stats.generated_tokens - 1))
        for counter, by_source in [(self._drafted, stats.drafted_by), (self._accepted, stats.accepted_by)]:
            for source, counts in by_source.items():
                for position, count in enumerate(counts):
                    counter.labels(model, source, position).inc(count)

    def texts_pooled(self, model: str, tokens: int) -> None:
        self._prompt.labels(model).inc(tokens)

    def answers_dropped(self, count: int, reason: str) -> None:
        self._answers.labels(reason).inc(count)


class _StatusCollector(Collector):
    """Reads the state of the engines and the queue at each scrape."""

    def __init__(self, models: ModelPool, queue: AnswerQueue) -> None:
        self._models, self._queue = models, queue

    def collect(self) -> Iterator[Metric]:
        status = self._models.totals()
        for name, help_text, value in [
            ("running", "Answers in the batch.", status["running"]),
            ("waiting", "Answers that wait for a place in it.", status["waiting"]),
            ("queue_length", "Answers of all the requests in progress.", self._queue.length),
            ("queue_capacity", "The length past which a request gets a 429.", self._queue.capacity),
            ("cache_bytes", "Memory that the cache holds.", status["cache_bytes"]),
            ("cache_budget_bytes", "Memory that it may hold.", status["cache_budget_bytes"]),
            ("cached_texts", "Texts kept for reuse.", status["cached_texts"]),
        ]:
            yield GaugeMetricFamily(f"forecheck_{name}", help_text, value)
        loaded = GaugeMetricFamily("forecheck_model_loaded", "1 while the model is in memory.", labels=["model"])
        in_memory = {served.name: 1 for served in self._models.in_memory()}
        for name, is_loaded in ({served.name: 0 for served in self._models.catalog.known} | in_memory).items():
            loaded.add_metric([name], is_loaded)
        yield loaded
        yield CounterMetricFamily("forecheck_passes", "Passes of the target.", status["passes"])
        yield CounterMetricFamily("forecheck_preemptions", "Answers set aside to free memory.", status["preemptions"])
