"""One large request takes bounded work, and holds up nobody. Work is counted, never timed."""

import asyncio
import random
from unittest import mock

import pytest
from tokenizers import Tokenizer

from forecheck import ContextLengthError, Engine, OptionError, Result
from forecheck.backends import sequence_cache
from forecheck.backends.cache_spec import HEADROOM_TOKENS
from forecheck.engine.scheduling import admission
from forecheck.text.chat.encoder import ChatEncoder
from forecheck.text.chat.jinja_template import JinjaTemplate
from forecheck.text.structured.compiler import GrammarCompiler
from forecheck.text.structured.settings import StructureOptions
from support import internals
from support.models import byte_tokenizer, edited_copy, write_tiny
from support.scripts import outcome
from support.structures import SCHEMA

TEXT = random.Random(0).choices(range(10, 260), k=4000)
OPTIONS = {"seed": 3, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that a tokenizer is given."""
    lengths = []

    def encode_batch(self, texts, real=Tokenizer.encode_batch, **options):
        lengths.extend(map(len, texts))
        return real(self, texts, **options)

    monkeypatch.setattr(Tokenizer, "encode_batch", encode_batch)
    return lengths


@pytest.fixture(scope="module")
def long_pair(tiny, sibling, tmp_path_factory):
    return [
        edited_copy(model, tmp_path_factory.mktemp("long"), max_position_embeddings=4096) for model in (tiny, sibling)
    ]


def read_all(streams):
    async def read(stream):
        return Result.from_chunks([chunk async for chunk in stream])

    async def main():
        return await asyncio.gather(*map(read, streams))

    return asyncio.run(main())


@pytest.mark.parametrize("unit", ["Some words. ", "7", "🙂", " ", "<|im_end|>"])
@pytest.mark.parametrize("is_chat", [False, True])
def test_a_huge_prompt_is_refused_from_its_beginning(real_engine, tokenised, unit, is_chat):
    text = unit * (2_000_000 // len(unit))
    with pytest.raises(ContextLengthError, match="at least") as caught:
        real_engine.stream([{"role": "user", "content": text}] if is_chat else text)
    assert caught.value.is_lower_bound and caught.value.prompt_tokens >= caught.value.context == 8192
    assert max(tokenised) <= 1 << 16 and sum(tokenised) < len(text) // 2


def test_more_messages_than_tokens_of_context_are_refused_untokenised(engine, tokenised):
    with pytest.raises(ContextLengthError, match="at least 600 tokens"):
        engine.stream([{"role": "user", "content": "a"}] * 600)
    assert tokenised == []


@pytest.mark.parametrize("roles", [["user"], ["user", "assistant"], ["assistant", "tool"]])
@pytest.mark.parametrize("text", ["a", ""])
def test_of_many_tiny_messages_only_enough_to_fill_the_context_are_rendered(real_engine, roles, text):
    messages = [{"role": role, "content": text} for role in roles] * (8000 // len(roles))
    with (
        mock.patch.object(JinjaTemplate, "render", autospec=True, side_effect=JinjaTemplate.render) as rendering,
        pytest.raises(ContextLengthError, match="at least"),
    ):
        real_engine.stream(messages)
    assert max(len(call.args[1]) for call in rendering.call_args_list) < 2000


def test_many_messages_that_fit_once_their_thoughts_are_dropped_are_not_refused():
    template = (
        "{% set last = messages[-1].role == 'user' %}"
        "{% for m in messages %}{{ m.content }}{{ m.reasoning_content if not last }}{% endfor %}"
    )
    asked, answer = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "thinking": "t" * 99}
    encoder = ChatEncoder(byte_tokenizer(), JinjaTemplate(template, {}))
    assert len(encoder.encode([asked, *[answer] * 5000, asked], StructureOptions(), 5003)[0]) == 5002


def test_a_prompt_that_is_too_long_can_still_be_encoded(engine):
    assert len(engine.encode("x" * 300_000)) == 300_000


def test_what_answers_share_is_prepared_once(engine, tokenised):
    options = OPTIONS | {"prediction": "hello " * 50, "json_schema": SCHEMA, "temperature": 2}
    with mock.patch.object(GrammarCompiler, "compile", autospec=True, side_effect=GrammarCompiler.compile) as compiling:
        results = read_all(engine.astream_batch(["hello", "a world"], 3, **options))
    assert (tokenised, compiling.call_count) == ([5, 7, 300], 1)
    alone = [
        engine.generate(prompt, **options | {"seed": 3 + (i << 64), "speculation": "off"})
        for prompt in ("hello", "a world")
        for i in range(3)
    ]
    assert list(map(outcome, results)) == list(map(outcome, alone))
    with pytest.raises(OptionError, match="n must be"):
        engine.astream_batch(["hello"], 0)


def test_answers_without_a_seed_each_get_their_own(engine, tokenised):
    options = OPTIONS | {"seed": None, "temperature": 5}
    results = engine.generate_batch(["hello"] * 4, **options) + read_all(engine.astream_batch(["hello"], 4, **options))
    assert (len({tuple(result.token_ids) for result in results}), tokenised) == (8, [5, 5])


def test_a_generator_may_change_the_prompt_that_it_has_given(engine):
    def growing(tokens):
        for token in (7, 8, 9):
            tokens.append(token)
            yield tokens

    assert [result.stats.prompt_tokens for result in engine.generate_batch(growing([]), **OPTIONS)] == [1, 2, 3]


def test_a_long_prediction_is_tokenised_in_pieces(engine, tokenised):
    engine.generate([7], prediction="hello world\n" * 30_000, **OPTIONS)
    assert max(tokenised) <= 1 << 16


def tight_engine(pair, engine, tokens, monkeypatch):
    """An engine whose cache holds this many tokens, and a list of its (requests, cache bytes) after each pass."""
    per_token = sum(kv_cache.spec.bytes_per_token for kv_cache in internals.models(engine).kv_caches)
    engine, passes = Engine(*pair, cache_gb=tokens * per_token / 1e9), []
    backend = internals.target(engine).backend

    def run(rows, real=backend.run):
        logits = real(rows)
        passes.append((len({row.sequence for row in rows}), internals.admission(engine).cache_bytes()))
        return logits

    monkeypatch.setattr(backend, "run", run)
    return engine, passes


@pytest.mark.parametrize("speculation", [4, "auto"])
def test_a_shared_prefix_counts_once_against_the_budget(long_pair, engine, monkeypatch, speculation):
    engine, passes = tight_engine(long_pair, engine, 2048 + 8 * (HEADROOM_TOKENS + 20), monkeypatch)
    results = engine.generate_batch([TEXT[:2049]] * 8, speculation=speculation, **OPTIONS)
    assert sorted(result.stats.cached_tokens for result in results) == [0] + [2048] * 7
    assert (max(count for count, _ in passes), engine.status.preemptions) == (8, 0)
    assert max(size for _, size in passes) <= engine.status.cache_budget_bytes


def test_a_draft_with_a_shorter_context_shares_its_pages_too(long_pair, engine, tmp_path, monkeypatch):
    pair = long_pair[0], edited_copy(long_pair[1], tmp_path, max_position_embeddings=1024)
    engine, passes = tight_engine(pair, engine, 2048 + 8 * (HEADROOM_TOKENS + 20), monkeypatch)
    engine.generate_batch([TEXT[:2049]] * 8, speculation=4, **OPTIONS)
    assert max(count for count, _ in passes) == 8


def test_answers_that_wait_for_one_prefill_are_not_compared_in_each_pass(long_pair, monkeypatch):
    compare = mock.Mock(side_effect=admission.shared_length)
    for module in (admission, sequence_cache):
        monkeypatch.setattr(module, "shared_length", compare)
    engine = Engine(long_pair[0], None)
    monkeypatch.setattr(internals.kv_cache(engine).spec, "prefill_rows", 16)
    engine.generate_batch([TEXT] * 16, speculation="off", **OPTIONS)
    assert compare.call_count < engine.status.passes


def test_equal_prompts_that_are_stored_apart_count_in_full(long_pair, engine, monkeypatch):
    """Each prompt is computed again for its logprobs."""
    engine, passes = tight_engine(long_pair, engine, 3000, monkeypatch)
    engine.generate_batch([TEXT[:1100]] * 5, prompt_logprobs=0, speculation=4, **OPTIONS)
    assert max(count for count, _ in passes) == 2
    assert max(size for _, size in passes) <= engine.status.cache_budget_bytes


def test_a_short_request_does_not_wait_behind_a_long_one_that_has_no_room(long_pair, engine, monkeypatch):
    engine, _ = tight_engine(long_pair, engine, 3000, monkeypatch)
    first, second, short = engine.generate_batch([TEXT[:2000], TEXT[2000:], [7, 8]], **OPTIONS)
    assert short.stats.queue_seconds < first.stats.prefill_seconds < second.stats.queue_seconds


def test_scoring_prompts_holds_few_logits_at_once(tmp_path, monkeypatch):
    engine, sizes = Engine(write_tiny(tmp_path, "llama", vocab_size=262144), None), []
    run = (backend := internals.target(engine).backend).run

    def measured(rows):
        sizes.append((logits := run(rows)).nbytes)
        return logits

    monkeypatch.setattr(backend, "run", measured)
    results = engine.generate_batch([TEXT[:100], TEXT[100:200]], prompt_logprobs=0, max_tokens=1)
    assert max(sizes) <= 2**25
    assert results[1].prompt_logprobs == engine.generate(TEXT[100:200], prompt_logprobs=0, max_tokens=1).prompt_logprobs
