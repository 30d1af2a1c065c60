import asyncio
import gc
import threading

import psutil
import pytest

from forecheck import Engine, ForecheckError
from support.models import SMALL
from support.servers import wait_until


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_memory_comes_back_though_the_engine_and_its_streams_are_still_held(backend):
    def used():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    with Engine(SMALL, None, backend=backend) as first:
        first.generate("Hello", max_tokens=2)  # What is imported or set up once stays.
    gc.collect()
    before = used()
    with Engine(SMALL, None, backend=backend, weights="f32") as engine:
        begun, unread = engine.stream("Hello"), engine.stream("Hello")
        next(begun)
        assert (taken := used() - before) > 400e6
    assert used() - before < taken / 5  # The streams still hold the tokenizer.
    for stream in (begun, unread):
        with pytest.raises(ForecheckError, match="closed"):
            list(stream)


def test_closing_fails_every_reader(tiny, sibling):
    engine, errors = Engine(tiny, sibling), []
    release = threading.Event()

    class Slow:
        def propose(self, tokens, limit):
            release.wait(0.01)
            return []

    def read(call):
        with pytest.raises(ForecheckError, match="closed") as caught:
            call()
        errors.append(caught)

    async def read_async():
        async for _ in engine.astream("a", **endless):
            pass

    endless = {"ignore_eos": True, "drafter": Slow(), "speculation": 1}
    calls = [lambda: engine.generate("a", **endless), lambda: asyncio.run(read_async())]
    threads = [threading.Thread(target=read, args=[call]) for call in calls]
    for thread in threads:
        thread.start()
    wait_until(lambda: engine.status.running == 2)
    engine.close()
    for thread in threads:
        thread.join(60)
    assert len(errors) == 2
    assert (engine.status.running, engine.status.cache_bytes, engine.info.model) == (0, 0, str(tiny))


def test_a_closed_engine_refuses_work_and_may_be_closed_again(tiny):
    with Engine(tiny, tiny) as engine:
        engine.generate("a", max_tokens=4)
    engine.close()
    for call in [lambda: engine.generate("a"), lambda: engine.decode([1]), engine.clear_cache, engine.__enter__]:
        with pytest.raises(ForecheckError, match="closed"):
            call()


def test_the_cache_on_disk_is_whole_once_it_has_closed(tiny, tmp_path):
    for cached in (False, True):
        with Engine(tiny, None, prompt_cache=tmp_path) as engine:
            assert (engine.generate([5, 6] * 100, max_tokens=1).stats.cached_tokens > 100) == cached
