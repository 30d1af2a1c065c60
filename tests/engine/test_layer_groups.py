"""Sliding and recurrent layers, which free old tokens: what they hold, and what can still be reused."""

import random

import pytest

from forecheck import Engine
from support import internals
from support.models import END, write_tiny
from support.scripts import fix_costs, outcome

TEXT = random.Random(0).choices(range(10, 260), k=6000)
OPTIONS = {"seed": 3, "max_tokens": 8, "ignore_eos": True, "logprobs": 2}


@pytest.fixture(scope="module", params=["mistral", "gemma4_text", "qwen3_5_text", "lfm2", "nemotron_h"])
def pair(request, tmp_path_factory):
    def write(disturbance):
        settings = {"disturbance": disturbance, "max_position_embeddings": 8192}
        return write_tiny(tmp_path_factory.mktemp("model"), request.param, **settings)

    return write(0), write(0.1)


@pytest.fixture
def checked(pair):
    """An engine, and a call that also compares its answer with plain decoding on an empty cache."""
    engine, reference = fix_costs(Engine(*pair, threads=1)), Engine(pair[0], None, threads=1)

    def generate(prompt, **options):
        result = engine.generate(prompt, **OPTIONS | options)
        reference.clear_cache()
        assert outcome(result) == outcome(reference.generate(prompt, speculation="off", **OPTIONS | options))
        return result

    return engine, generate


def can_roll_back(engine):
    return internals.kv_cache(engine).spec.rollback_tokens > 0


def full_attention_bytes(engine):
    """The bytes per token of the full-attention layers."""
    return sum(group.bytes_per_token for group in internals.kv_cache(engine).spec.groups if not group.window)


def test_memory_beside_the_full_layers_stays_flat(pair, monkeypatch):
    engine, sizes = Engine(pair[0], None, threads=1), {}
    target = internals.kv_cache(engine)

    def run(rows, real=target.backend.run):
        logits, length = real(rows), (rows[-1].parent or 0) + 2
        sizes[length] = target.backend.cache_bytes()
        return logits

    monkeypatch.setattr(target.backend, "run", run)
    engine.generate(TEXT[:5000], speculation="off", **OPTIONS | {"max_tokens": 1200})
    rest = {length: size - length * full_attention_bytes(engine) for length, size in sizes.items()}
    # Shortly before the prompt's end, a state is saved.
    assert max(rest[length] for length in rest if 2500 < length < 4700) <= max(rest[n] for n in rest if n <= 2500)
    assert max(rest[length] for length in rest if length > 5700) <= max(rest[n] for n in rest if 5000 < n <= 5700)
    assert all(sizes[length] <= target.spec.size(length) + target.spec.headroom for length in sizes if length < 5000)


def test_a_long_conversation_keeps_few_snapshots(checked):
    (engine, generate), history, sequence_counts = checked, [], []
    for turn in range(10):
        before, history = len(history), history + TEXT[300 * turn : 300 * turn + 300]
        result = generate(history)
        assert result.stats.cached_tokens >= before - 1
        history += result.token_ids
        sequence_counts.append(engine.status.cached_texts)
    assert max(sequence_counts) <= (4 if can_roll_back(engine) else 6)


def test_a_prompt_is_reused_after_a_long_answer(checked):
    """As when an answer is asked for again, or the next turn leaves out its reasoning."""
    engine, generate = checked
    assert generate(TEXT[:700], max_tokens=400).stats.accepted
    assert generate(TEXT[:700]).stats.cached_tokens == 699
    # A state cannot be cut back. One was saved 256 tokens before the prompt's last.
    assert generate(TEXT[:690] + TEXT[1000:1020]).stats.cached_tokens == (690 if can_roll_back(engine) else 443)


def test_a_next_turn_and_an_edited_message_reuse_the_messages_before(checked):
    """The template's opening of an answer, such as `<think>`, is gone from the next turn."""
    engine, generate = checked
    system, first, answer, second = ([*TEXT[start : start + 70], END] for start in (0, 100, 200, 300))
    opening = TEXT[500:504]

    def reused(*messages):
        return generate([token for message in messages for token in message] + opening).stats.cached_tokens

    assert reused(system, first) == 0
    assert reused(system, first, answer, second) == 142
    assert reused(system, first, answer, first) == 213
    assert reused(system, second) == 71 or can_roll_back(engine)


def test_a_prefix_that_was_freed_is_read_again_once(checked):
    _, generate = checked
    results = [generate(TEXT[:300] + TEXT[start : start + 600]) for start in (1000, 2000, 3000, 4000)]
    assert [result.stats.cached_tokens for result in results] == [0, 0, 300, 300]


def test_prompts_that_arrive_together_share_their_prefix(checked):
    engine, generate = checked
    batch = [TEXT[:500] + TEXT[start : start + 600] for start in (1000, 2000, 3000)]
    results = engine.generate_batch(batch, **OPTIONS)
    assert [result.stats.cached_tokens for result in results] == [0, 500, 500]
    assert list(map(outcome, results)) == [outcome(generate(prompt)) for prompt in batch]


def test_a_budget_counts_only_what_is_held(pair):
    roomy = Engine(pair[0], None, threads=1)
    spec = internals.kv_cache(roomy).spec
    budget = 8192 * full_attention_bytes(roomy) + 1000 * spec.bytes_per_token
    engine = Engine(pair[0], None, threads=1, cache_gb=budget / 1e9)
    assert engine.info.context == 8192
    batch = [TEXT[start : start + 1500] for start in (0, 1500, 3000)]
    results = engine.generate_batch(batch, **OPTIONS | {"max_tokens": 200})
    assert engine.status.cache_bytes <= budget
    assert list(map(outcome, results)) == list(
        map(outcome, roomy.generate_batch(batch, **OPTIONS | {"max_tokens": 200}))
    )


def test_a_finished_sequence_holds_only_the_state_of_its_recurrent_layers(tiny_of):
    engine = Engine(tiny_of("qwen3_5_text"), None)
    engine.generate(TEXT[:100], **OPTIONS)
    target = internals.kv_cache(engine)
    states = sum(group.state_bytes for group in target.spec.groups)
    # The prompt's snapshot and the whole sequence share the first page of the full layer.
    assert target.backend.cache_bytes() == 2 * states + 3 * 64 * full_attention_bytes(engine)
