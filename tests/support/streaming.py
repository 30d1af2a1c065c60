"""Streams tiny models. Their KV cache is larger than their weights, so no `memory_gb` would make them read much."""

from unittest import mock

from forecheck import Engine
from forecheck.backends.streaming import StreamingPlan
from forecheck.engine.loading.loader import Loader
from support import internals


def streamed_engine(*models, budget=0, read_ahead_bytes=24_000, **arguments):
    """An engine that keeps at most `budget` bytes of weights, KV cache and buffers in memory."""

    def plan_memory(*drafts, real=Loader.plan_memory, **options):
        return real(*drafts, **options)._replace(streaming=StreamingPlan(0, read_ahead_bytes, 256, 255))

    with mock.patch.object(Loader, "plan_memory", plan_memory):
        engine = Engine(*models, **arguments)
    set_budget(engine, budget)
    return engine


def set_budget(engine, size_bytes):
    internals.target(engine).backend.budget = size_bytes


def cache_stats(engine):
    return internals.target(engine).backend.streamer.cache.stats()
