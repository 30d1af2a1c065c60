"""Whatever happened before, a request gets the same answer as on a cold engine."""

import gc
import itertools
import subprocess
import sys

import pytest

from forecheck import Engine, ForecheckError, ModelError, Result
from forecheck.backends.native import NativeBackend
from support import internals
from support.models import END, SMALL, VOCAB_SIZE, edited_copy, write_tiny
from support.scripts import ToyModel, fix_costs, ids_of, outcome, reciting

PROMPT = ids_of("hello world, and hello again")
OPTIONS = {"seed": 3, "max_tokens": 30, "ignore_eos": True, "logprobs": 2, "speculation": 4}


def test_five_turns_and_then_an_edit(engine, cold):
    endings = [{"logit_bias": {END: 7}}, {"stop": list("abcdefghijklm")}, {"max_tokens": 9, "ignore_eos": True}]
    history, starts, reasons = [], [], []
    for turn, ending in enumerate([*endings, *endings[:2]]):
        options = OPTIONS | {"ignore_eos": False} | ending
        starts.append(len(history))
        history += ids_of(f"question {turn}")
        result = engine.generate(history, **options)
        assert outcome(result) == outcome(cold(history, **options))
        # The last token of an answer is never read, unless it was a guess.
        assert result.stats.cached_tokens == max(0, starts[-1] - 1)
        history += result.token_ids
        reasons.append("end" if result.token_ids[-1] == END else result.finish_reason)
    assert set(reasons) == {"end", "stop", "length"}

    history[starts[1] + 2] ^= 1
    result = engine.generate(history, **OPTIONS)
    assert outcome(result) == outcome(cold(history, **OPTIONS))
    assert result.stats.cached_tokens == starts[1] + 2


def test_a_repeated_prompt_reads_one_token(engine):
    assert engine.generate(PROMPT, **OPTIONS).stats.cached_tokens == 0
    assert engine.generate(PROMPT, **OPTIONS).stats.cached_tokens == len(PROMPT) - 1


@pytest.mark.parametrize("read", range(21))
def test_after_a_closed_stream(engine, cold, read):
    stream = engine.stream(PROMPT, **OPTIONS)
    prompt = PROMPT + [chunk.token_id for chunk in itertools.islice(stream, read)] + [9]
    stream.close()
    result = engine.generate(prompt, **OPTIONS)
    assert outcome(result) == outcome(cold(prompt, **OPTIONS))
    assert result.stats.cached_tokens >= (len(prompt) - 2 if read else 0)


def test_closing_a_stream_stops_the_work(toy):
    model = reciting(ids_of("abcdefgh"))
    stream = toy(model).stream(PROMPT, speculation="off")
    next(stream), next(stream)
    stream.close()
    assert len(model.passes) == 2


@pytest.mark.parametrize("method", ["run", "keep"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_after_an_interruption_at_any_call_of_either_model(tiny, cold, monkeypatch, method, when):
    engine, real, expected = Engine(tiny, tiny), getattr(NativeBackend, method), cold(PROMPT, **OPTIONS)
    prompt = PROMPT + expected.token_ids[:12]
    for failing_call in range(1, 14):
        calls = itertools.count(1)

        def failing(*arguments, failing_call=failing_call, calls=calls):
            if next(calls) != failing_call:
                return real(*arguments)
            if when == "after":
                real(*arguments)
            raise KeyboardInterrupt

        engine.clear_cache()
        with monkeypatch.context() as patch:
            patch.setattr(NativeBackend, method, failing)
            with pytest.raises(KeyboardInterrupt):
                engine.generate(PROMPT, **OPTIONS)
        result = engine.generate(prompt, **OPTIONS | {"temperature": 0})
        assert outcome(result) == outcome(cold(prompt, **OPTIONS | {"temperature": 0}))
        assert result.stats.accepted == result.stats.drafted


def test_streams_may_overlap(engine, cold):
    prompts = [PROMPT, PROMPT[:9], [*PROMPT, 77]]
    columns = zip(*(engine.stream(prompt, **OPTIONS) for prompt in prompts), strict=True)
    for prompt, chunks in zip(prompts, zip(*columns, strict=True), strict=True):
        assert outcome(Result.from_chunks(chunks)) == outcome(cold(prompt, **OPTIONS))


def test_an_unfinished_stream_is_no_result(engine):
    with pytest.raises(ForecheckError, match="stop short"):
        Result.from_chunks(itertools.islice(engine.stream(PROMPT, **OPTIONS), 3))


def test_abandoned_streams_of_one_text_leave_one_cache(toy):
    model = reciting(ids_of("abcdefgh"))
    engine = toy(model)
    streams = [engine.stream(PROMPT, temperature=0) for _ in range(5)]
    assert all(map(next, streams))
    del streams
    gc.collect()
    internals.wait_for_scheduler(engine)
    assert sum(map(bool, model.histories.values())) == 1
    engine.clear_cache()
    assert not any(model.histories.values())


@pytest.mark.parametrize("length", [1, 4, 16])
def test_a_model_drafting_for_itself_is_always_right(tiny, length):
    """A stale draft cache would leave the output equal, but would show as rejected guesses."""
    engine, prompt = Engine(tiny, tiny), PROMPT
    for speculation in (length, "off", length, length):
        result = engine.generate(
            prompt, **OPTIONS | {"temperature": 0, "frequency_penalty": 1, "speculation": speculation}
        )
        assert result.stats.accepted == result.stats.drafted
        assert result.stats.drafted or speculation == "off"
        prompt = prompt + result.token_ids[:-3]


@pytest.mark.parametrize("speculation", [5, "auto"])
@pytest.mark.parametrize("wrong", [range(39, 40), range(41, 42), range(30, 130)], ids=str)
def test_the_draft_cache_is_right_after_rejections_and_a_pause(toy, speculation, wrong):
    def predict(history):
        return {10 + hash(history) % 200: 1.0}

    draft = ToyModel(lambda history: {5: 1.0} if len(history) in wrong else predict(history))
    engine = fix_costs(toy(ToyModel(predict), draft))
    chunks = list(engine.stream(PROMPT, temperature=0, max_tokens=250, speculation=speculation))
    assert any(chunk.discarded for chunk in chunks)
    assert sum(chunk.origin != "target" for chunk in chunks[-60:]) >= 49


def test_a_draft_with_a_short_context_rereads_a_bounded_amount(tiny, sibling, tmp_path, cold, monkeypatch):
    engine = Engine(tiny, edited_copy(sibling, tmp_path, max_position_embeddings=32))
    rows, backend = [], internals.draft(engine).kv_cache.backend
    monkeypatch.setattr(backend, "run", lambda batch, run=backend.run: rows.extend(batch) or run(batch))
    options = OPTIONS | {"max_tokens": 300}
    result = engine.generate(PROMPT * 3, **options)
    assert outcome(result) == outcome(cold(PROMPT * 3, **options))
    assert max(row.parent or 0 for row in rows) < 32 + 4
    assert len(rows) < result.stats.drafted + 2 * 300


@pytest.mark.parametrize("accept", ["match", "rejection"])
def test_either_vocabulary_may_be_padded(tiny, tmp_path, accept):
    padded = write_tiny(tmp_path, vocab_size=VOCAB_SIZE + 116)
    for target, draft in [(tiny, padded), (padded, tiny)]:
        engine, options = Engine(target, draft), OPTIONS | {"temperature": 3, "repetition_penalty": 1.1}
        result = engine.generate(PROMPT, accept=accept, **options)
        assert result.stats.accepted > 0
        assert (max(result.token_ids) >= VOCAB_SIZE) == (target == padded)
        if accept == "match":
            assert outcome(result) == outcome(engine.generate(PROMPT, **options | {"speculation": "off"}))


@pytest.mark.parametrize("accept", ["match", "rejection"])
@pytest.mark.parametrize("temperature", [1e-6, 5e-324])
def test_a_vanishing_temperature_is_greedy(tiny, accept, temperature):
    engine = Engine(tiny, tiny)
    result = engine.generate(PROMPT, temperature=temperature, accept=accept, **OPTIONS)
    assert outcome(result) == outcome(engine.generate(PROMPT, temperature=0, **OPTIONS))
    assert result.stats.accepted == result.stats.drafted > 0


@pytest.mark.parametrize("speculation", [4, "auto"])
@pytest.mark.parametrize("accept", ["match", "rejection"])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_draft_that_is_not_finite_makes_plain_steps(toy, speculation, accept, poison):
    engine = fix_costs(toy(reciting(ids_of("?abcdefg")), ToyModel(lambda history: {9: poison})))
    result = engine.generate("?", top_k=1, max_tokens=7, speculation=speculation, accept=accept)
    assert (result.text, result.stats.drafted) == ("abcdefg", 0)


def test_a_target_that_is_not_finite_is_an_error(toy):
    engine = toy(ToyModel(lambda history: {9: float("nan") if history[0] == 5 else 1.0}))
    with pytest.raises(ModelError, match="not finite"):
        engine.generate([5])
    assert engine.generate([6], max_tokens=2).token_ids == [9, 9]


def test_python_may_exit_while_a_daemon_thread_is_in_a_pass():
    program = """
import sys, threading, forecheck
stream = forecheck.Engine(sys.argv[1], None).stream("Once", ignore_eos=True, speculation="off")
next(stream)
threading.Thread(target=list, args=[stream], daemon=True).start()
"""
    assert subprocess.run([sys.executable, "-c", program, SMALL]).returncode == 0
