"""Requests that share passes, caches and memory. Each must equal its solo run."""

import asyncio
import gc
import itertools
import random
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from forecheck import Engine, ForecheckError, ModelError, OptionError, PromptError, Result
from forecheck.backends.cache_spec import HEADROOM_TOKENS
from forecheck.engine.scheduling.admission import MAX_RUNNING
from forecheck.engine.scheduling.handles import MAX_UNREAD_CHUNKS
from forecheck.sampling.penalties import Penalties
from forecheck.sampling.settings import SamplingParams
from support import internals
from support.scripts import Replay, ToyModel, fix_costs, ids_of, outcome, reciting, wrong_at

PROMPT = ids_of("hello world, and hello again")
OPTIONS = {"seed": 3, "max_tokens": 30, "ignore_eos": True, "logprobs": 2}
TEXT = random.Random(0).choices(range(10, 260), k=512)


def prompts(count, length, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(10, 260), k=length) for _ in range(count)]


def record_passes(monkeypatch, model):
    """A list that collects the rows of each pass, of a runner or a KV cache manager, from now on."""
    passes, backend = [], model.backend
    monkeypatch.setattr(backend, "run", lambda rows, run=backend.run: passes.append(rows) or run(rows))
    return passes


def count_sequences(rows):
    return len({row.sequence for row in rows})


@pytest.mark.parametrize("speculation", ["off", 3, "auto"])
def test_a_batch_shares_passes_of_both_models(engine, cold, monkeypatch, speculation):
    batch = [PROMPT, PROMPT[:5], PROMPT * 9, PROMPT[::-1], PROMPT]
    target, draft = (
        record_passes(monkeypatch, kv_cache) for kv_cache in internals.models(fix_costs(engine, row=0.01)).kv_caches
    )
    results = engine.generate_batch(batch, speculation=speculation, repetition_penalty=1.2, **OPTIONS)
    assert list(map(outcome, results)) == [outcome(cold(each, repetition_penalty=1.2, **OPTIONS)) for each in batch]
    assert max(map(count_sequences, target)) >= 4
    assert speculation == "off" or max(map(count_sequences, draft)) >= 4


def test_requests_that_accept_differently_join_late_or_leave(engine, cold, monkeypatch):
    """The four requests accept 0, 1, 3 and 4 of their 4 guesses."""
    batch, passes = [PROMPT, PROMPT[:5], PROMPT * 2, PROMPT[::-1]], record_passes(monkeypatch, internals.target(engine))
    options = OPTIONS | {"max_tokens": 60}
    solo = [cold(prompt, **options) for prompt in batch]
    first, *others = (
        engine.stream(prompt, speculation=4, drafter=Replay(prompt + result.token_ids, wrong_at(offset)), **options)
        for prompt, result, offset in zip(batch, solo, [0, 1, 3, 4], strict=True)
    )
    read = [next(first)]
    starts = [next(others[0]), next(others[1])]
    read += itertools.islice(first, 4)
    starts.append(next(others[2]))
    read += itertools.islice(first, 7)
    first.close()
    assert [chunk.logprob for chunk in read] == solo[0].logprobs[:12]
    for start, rest, expected in zip(starts, others, solo[1:], strict=True):
        assert outcome(Result.from_chunks([start, *rest])) == outcome(expected)
    assert max(map(count_sequences, passes)) == 4


def test_threads_with_every_kind_of_request(engine, cold):
    rng = random.Random(1)
    jobs = [
        (
            PROMPT[: rng.randrange(1, 28)] + prompt[: rng.randrange(200)],
            {"seed": index, "max_tokens": rng.randrange(1, 40), "logprobs": 1, "top_p": rng.choice([1, 0.8])},
            {"speculation": rng.choice(["auto", "auto", "off", 5])},
        )
        for index, prompt in enumerate(prompts(60, 200))
    ]

    def run(job):
        prompt, options, speculation = job
        if options["seed"] % 2:
            return engine.generate(prompt, **options, **speculation)
        return Result.from_chunks(engine.stream(prompt, **options, **speculation))

    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(run, jobs))
    assert list(map(outcome, results)) == [outcome(cold(prompt, **options)) for prompt, options, _ in jobs]
    engine.clear_cache()
    assert (engine.status.running, engine.status.waiting, engine.status.cache_bytes) == (0, 0, 0)


def test_async_streams(engine, cold):
    async def read(prompt):
        return Result.from_chunks([chunk async for chunk in engine.astream(prompt, **OPTIONS)])

    async def main():
        return await asyncio.gather(*map(read, prompts(6, 40)))

    assert list(map(outcome, asyncio.run(main()))) == [outcome(cold(each, **OPTIONS)) for each in prompts(6, 40)]
    with pytest.raises(OptionError):
        engine.astream(PROMPT, top_p=2)


@pytest.mark.parametrize("cancelled_pass", [1, 2, 6], ids=["first of prefill", "second of prefill", "decoding"])
def test_a_cancelled_task_stops_within_its_pass(toy, monkeypatch, cancelled_pass):
    model, reached, resume = reciting(TEXT), threading.Event(), threading.Event()
    engine = toy(model)

    def run(rows, real=model.run):
        if len(model.passes) + 1 == cancelled_pass:
            reached.set()
            resume.wait(30)
        return real(rows)

    async def read():
        async for _ in engine.astream(TEXT[:400]):
            pass

    async def main():
        running = asyncio.create_task(read())
        await asyncio.to_thread(reached.wait, 30)
        queued = asyncio.create_task(read())
        await asyncio.sleep(0)
        running.cancel(), queued.cancel()
        await asyncio.wait([running, queued])

    monkeypatch.setattr(model, "run", run)
    asyncio.run(main())
    resume.set()
    internals.wait_for_scheduler(engine)
    assert (len(model.passes), engine.status.running, engine.status.waiting) == (cancelled_pass, 0, 0)


def test_a_stream_that_is_not_read_gives_way_and_resumes(engine, cold):
    options = OPTIONS | {"max_tokens": 400, "speculation": "off"}
    stream = engine.stream(PROMPT, **options)
    first = next(stream)
    engine.generate([9], **options | {"max_tokens": MAX_UNREAD_CHUNKS + 20})
    assert (engine.status.running, engine.status.waiting) == (0, 1)
    engine.clear_cache()
    assert engine.status.cache_bytes == 0
    assert outcome(Result.from_chunks([first, *stream])) == outcome(cold(PROMPT, **options))


def test_a_long_queue_is_served_in_order(engine, monkeypatch):
    passes = record_passes(monkeypatch, internals.target(engine))
    results = engine.generate_batch(prompts(80, 2), **OPTIONS | {"max_tokens": 8, "speculation": "off"})
    waits = [result.stats.queue_seconds for result in results]
    assert max(map(count_sequences, passes)) == MAX_RUNNING
    assert max(waits[:MAX_RUNNING]) < min(waits[MAX_RUNNING:])


def test_a_prefill_does_not_stall_the_others(engine, monkeypatch):
    decoding = engine.stream(PROMPT, **OPTIONS | {"max_tokens": 200, "speculation": "off"})
    next(decoding)
    target, draft = (record_passes(monkeypatch, kv_cache) for kv_cache in internals.models(fix_costs(engine)).kv_caches)
    engine.generate(TEXT[:480], **OPTIONS | {"max_tokens": 3, "speculation": 1})
    decoding.close()
    assert all(count_sequences(rows) == 2 and len(rows) <= 33 for rows in target)
    assert max(map(len, draft)) <= 128


def test_a_short_prompt_overtakes_a_long_one(engine):
    long, short = engine.generate_batch([TEXT[:500], PROMPT], max_tokens=1)
    assert short.stats.prefill_seconds < long.stats.prefill_seconds


def test_equal_prompts_are_read_once_and_stored_once(engine, monkeypatch):
    options = OPTIONS | {"max_tokens": 4, "speculation": "off"}
    engine.generate(TEXT[:400], **options)
    alone = engine.status.cache_bytes
    engine.clear_cache()
    passes = record_passes(monkeypatch, internals.target(engine))
    results = engine.generate_batch([[*TEXT[:400], last] for last in (5, 6, 7)], **options)
    assert [result.stats.cached_tokens for result in results] == [0, 400, 400]
    assert sum(map(len, passes)) == 400 + 3 * 4
    assert engine.status.cache_bytes == alone // 7 * 9  # six pages in common, and one each


def test_conversations_that_take_turns_keep_their_caches(engine, cold):
    histories = [TEXT[:70] + prompt for prompt in prompts(3, 5)]
    for turn in range(3):
        for history in histories:
            result = engine.generate(history, **OPTIONS)
            assert outcome(result) == outcome(cold(history, **OPTIONS))
            assert turn == 0 or result.stats.cached_tokens >= len(history) - 3
            history += [*result.token_ids, 9, 9]
    assert engine.status.cached_texts == 3


@pytest.mark.parametrize("speculation", [4, "auto"])
def test_a_tight_budget_holds_and_changes_no_answer(tiny, sibling, engine, cold, monkeypatch, speculation):
    per_token = sum(kv_cache.spec.bytes_per_token for kv_cache in internals.models(engine).kv_caches)
    roomy, engine = engine, Engine(tiny, sibling, cache_gb=900 * per_token / 1e9)
    sizes, backends = [], [kv_cache.backend for kv_cache in internals.models(engine).kv_caches]

    def run(rows, real=backends[0].run):
        logits = real(rows)
        sizes.append(sum(backend.cache_bytes() for backend in backends))
        return logits

    monkeypatch.setattr(backends[0], "run", run)
    batch, options = prompts(7, 20), OPTIONS | {"max_tokens": 300, "frequency_penalty": 0.5}
    results = engine.generate_batch(batch, speculation=speculation, **options)
    assert list(map(outcome, results)) == [outcome(cold(prompt, **options)) for prompt in batch]
    assert engine.status.preemptions > 0
    roomy.generate_batch(batch, speculation=speculation, **options)
    assert 0 < max(sizes) <= engine.status.cache_budget_bytes < roomy.status.cache_bytes


def test_a_budget_must_fit_the_context_and_the_machine(tiny):
    for budget, fault in [(1e-6, "too small"), (1e5, "too large"), (0, "above 0"), ("1", "a number")]:
        with pytest.raises(OptionError, match=fault):
            Engine(tiny, None, cache_gb=budget)


@pytest.mark.parametrize("fault", ["not finite", "raises", "draft raises"])
def test_one_failing_request_harms_no_other(toy, fault):
    def predict(history, broken):
        if history[0] == 5 and len(history) > 9 and broken:
            return {9: float("nan") if fault == "not finite" else 1 / 0}
        return {10 + hash(history) % 200: 1.0}

    target = ToyModel(lambda history: predict(history, fault != "draft raises"))
    engine = fix_costs(toy(target, ToyModel(lambda history: predict(history, fault == "draft raises"))))
    options = {"temperature": 0, "max_tokens": 40, "speculation": 3}
    expected = engine.generate([6], **options)
    good, bad = engine.stream([6], **options), engine.stream([5], **options)
    first = next(good)
    with pytest.raises(ModelError if fault == "not finite" else ZeroDivisionError):
        list(bad)
    result = Result.from_chunks([first, *good])
    assert outcome(result) == outcome(expected)
    assert result.stats.accepted == result.stats.drafted == expected.stats.drafted


def test_less_is_drafted_as_the_load_rises(toy):
    def guess(history):
        right = TEXT[len(history) % len(TEXT)]
        return {right if hash(history) % 4 else 4: 0.75, 5: 0.25}

    drafted, costs = [], []
    for count in (1, 4, 32):
        speeds = []
        for speculation in ("auto", "off"):
            target, draft = reciting(TEXT), ToyModel(guess)
            engine = fix_costs(toy(target, draft), row=0.1, draft=0.1)
            batch = [[10 + index] * 20 for index in range(count)]
            results = engine.generate_batch(batch, temperature=0, max_tokens=100, speculation=speculation)
            speeds.append(sum(0.9 + 0.1 * rows for rows in target.passes) + sum(0.09 + 0.01 * n for n in draft.passes))
            drafted += [results[0].stats.drafted / results[0].stats.target_passes] * (speculation == "auto")
        costs.append(speeds[1] / speeds[0])
    assert drafted[0] > drafted[1] > 0.5 > drafted[2]
    assert costs[0] > costs[1] > 1.1
    assert costs[2] > 0.97


def test_guesses_are_counted_by_source_and_position(engine, cold):
    plain = cold(PROMPT, **OPTIONS | {"max_tokens": 32})
    drafter = Replay(PROMPT + plain.token_ids, wrong_at(2))
    stats = engine.generate(PROMPT, speculation=3, drafter=drafter, **OPTIONS | {"max_tokens": 32}).stats
    assert (stats.drafted_by, stats.accepted_by) == ({"drafter": [10, 10, 10]}, {"drafter": [10, 10]})


@pytest.mark.parametrize("chunk", [1, 7, 128])
def test_a_prompts_logprobs_are_those_that_writing_it_gave(engine, monkeypatch, chunk):
    written = engine.generate(PROMPT[:1], **OPTIONS | {"max_tokens": 150})
    monkeypatch.setattr(internals.kv_cache(engine).spec, "prefill_rows", chunk)
    batch = [PROMPT[:1] + written.token_ids[:length] for length in (149, 40, 0)]
    for prompt, result in zip(batch, engine.generate_batch(batch, prompt_logprobs=2, **OPTIONS), strict=True):
        assert result.prompt_logprobs + result.logprobs[:1] == written.logprobs[: len(prompt)]
    assert written.prompt_logprobs is None


def test_a_prompt_that_is_evicted_while_it_is_scored(tiny, engine, monkeypatch):
    """The older request grows until the two no longer fit."""
    options, budget = OPTIONS | {"speculation": "off"}, 2 * HEADROOM_TOKENS + 400
    tight = Engine(tiny, None, cache_gb=budget * internals.kv_cache(engine).spec.bytes_per_token / 1e9)
    monkeypatch.setattr(internals.kv_cache(tight).spec, "prefill_rows", 8)
    older = tight.stream([9], **options | {"max_tokens": 200})
    next(older)
    admission, evicted = internals.admission(tight), []

    def make_room():
        if admission.preemptions and not evicted:
            evicted.extend(len(sequence.tokens) for sequence in internals.kv_cache(tight).idle)
            internals.kv_cache(tight).clear()

    monkeypatch.setattr(admission, "make_room", make_room)
    scored = tight.generate(TEXT[:380], prompt_logprobs=1, **options)
    assert 0 < max(evicted) < 379
    assert scored.prompt_logprobs == engine.generate(TEXT[:380], prompt_logprobs=1, **options).prompt_logprobs


def test_a_batch_fails_without_waiting_for_its_other_answers(toy):
    has_failed = threading.Event()

    def predict(history):
        if len(history) == 4:
            has_failed.wait(5)
        return {9: float("nan") if history[0] == 5 else 1.0}

    engine = toy(ToyModel(predict))
    with pytest.raises(ModelError):
        engine.generate_batch([[6], [5]], speculation="off")
    has_failed.set()
    internals.wait_for_scheduler(engine)
    assert engine.status.running == 0
    assert engine.status.passes <= 4


def test_a_waiting_request_takes_no_memory_for_penalties_that_it_lacks():
    tracemalloc.start()
    try:
        Penalties(SamplingParams(), PROMPT, 150_000).record(9)
        assert tracemalloc.get_traced_memory()[1] < 150_000
    finally:
        tracemalloc.stop()


def test_a_bad_batch_is_refused_before_any_work(engine):
    passes = engine.status.passes
    for batch in ["one prompt", None, [PROMPT, ""]]:
        with pytest.raises(PromptError):
            engine.generate_batch(batch)
    assert (engine.generate_batch([]), engine.status.passes) == ([], passes)


def test_a_drafter_that_calls_its_own_engine_is_dropped(engine):
    class Recursive:
        def propose(self, tokens, limit):
            return engine.generate(tokens, max_tokens=limit).token_ids

    with pytest.warns(UserWarning, match=ForecheckError.__name__):
        assert engine.generate(PROMPT, drafter=Recursive(), **OPTIONS).stats.generated_tokens == 30


def test_an_engine_that_is_dropped_frees_its_model_and_thread(tiny):
    engine = Engine(tiny, None)
    engine.generate(PROMPT, **OPTIONS)
    backend, thread = weakref.ref(internals.target(engine).backend), internals.worker_thread(engine)
    gc.disable()
    try:
        del engine
        thread.join(30)
    finally:
        gc.enable()
    assert (backend(), thread.is_alive()) == (None, False)
