"""Draft heads in the decode loop. `support/hunt.py` also crosses them with grammars, predictions and eviction."""

import functools
import itertools
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

from forecheck import Engine
from forecheck.drafting.shortlist import Shortlist
from forecheck.sampling.host import HostSampler
from support import internals
from support.heads import Pair
from support.scripts import fix_costs

KINDS = ["mtp", "assistant", "dspark", "eagle3"]
PROMPTS = [list(range(10, 150)), list(range(200, 170, -1)), [7]]
BIAS = dict.fromkeys([21, 23, 25], 100)  # a logit bias that leaves only these tokens


def trace(chunks):
    return [(chunk.token_id, chunk.discarded) for chunk in chunks]


@pytest.mark.parametrize("name", KINDS)
def test_a_fixed_chain_is_the_same_in_a_batch_and_after_losing_the_cache(pair_of, name):
    engine = Engine(pair_of(name).model, pair_of(name).draft)
    options = {"speculation": 3, "accept": "rejection", "seed": 3, "max_tokens": 24, "ignore_eos": True}
    alone = [trace(engine.stream(prompt, **options)) for prompt in PROMPTS]
    assert all(any(discarded for _, discarded in steps) for steps in alone)
    streams, together = [engine.stream(prompt, **options) for prompt in PROMPTS], []
    for count in range(24):
        if count == 9:  # From here on only one runs at a time, and the others are evicted.
            internals.set_cache_budget(engine, 1)
        together.append(trace(map(next, streams)))
    assert engine.status.preemptions
    assert [list(steps) for steps in zip(*together, strict=True)] == alone


@pytest.mark.parametrize(("name", "speculation"), [("mtp", 2), ("dspark", "auto")])
def test_rejection_keeps_the_distribution(pair_of, name, speculation):
    engine = fix_costs(Engine(pair_of(name).model, pair_of(name).draft), row=0.01, draft=0.001)
    options, prompt = {"logit_bias": BIAS, "temperature": 3, "max_tokens": 4, "ignore_eos": True}, [5, 6]

    def probability(answer):
        texts = [(*prompt, *answer[:length]) for length in range(3)]
        weights = [{token: np.exp(logprob(text, token) / 3) for token in BIAS} for text in texts]
        return np.prod([weight[token] / sum(weight.values()) for weight, token in zip(weights, answer, strict=True)])

    @functools.cache
    def logprob(text, token):
        return engine.generate([*text, token], max_tokens=1, prompt_logprobs=0).prompt_logprobs[-1].logprob

    runs = [
        engine.generate(prompt, seed=seed, accept="rejection", speculation=speculation, **options)
        for seed in range(1200)
    ]
    accepted = sum(sum(run.stats.accepted_by.get("model", ())) for run in runs)
    assert 300 < accepted < sum(sum(run.stats.drafted_by.get("model", ())) for run in runs)
    answers, counts = list(itertools.product(BIAS, repeat=3)), Counter(tuple(run.token_ids[:3]) for run in runs)
    assert chisquare([counts[key] for key in answers], [1200 * probability(key) for key in answers]).pvalue > 1e-3


@pytest.mark.parametrize("name", ["mtp", "assistant", "dspark"])
def test_a_large_vocabulary_is_scored_by_a_shortlist_of_each_requests_own(tmp_path, monkeypatch, name):
    size = {"vocab_size": 70_001} | ({"hidden_size_per_layer_input": 0} if name == "assistant" else {})
    pair, seen, real = Pair(tmp_path, name, **size), {}, HostSampler._proposal

    def proposal(sampler, logits, row_input):
        seen.setdefault(row_input.position, logits.copy())
        return real(sampler, logits, row_input)

    monkeypatch.setattr(HostSampler, "_proposal", proposal)
    prompts, options = [[60_000, 5, 69_999], [7] * 9], {"temperature": 0, "speculation": 1, "max_tokens": 3}
    engine = Engine(pair.model, pair.draft, weights="bf16")
    text, alone = prompts[0] + engine.generate(prompts[0], **options).token_ids[:1], seen.pop(4)
    listed = np.isfinite(alone)
    assert listed[text].all()
    assert 0.24 < listed.mean() < 0.26
    assert np.corrcoef(alone[listed], pair.logits(text, [])[listed])[0, 1] > 0.95
    engine.generate_batch(prompts, **options)
    np.testing.assert_array_equal(seen.pop(4), alone)
    Engine(pair.model, pair.draft, weights="f32").generate(prompts[0], **options)
    assert np.isfinite(seen[4]).all()


def test_a_shortlist_moves_to_the_language_that_the_target_writes():
    size, languages = 1 << 17, [slice(100_000, 112_000), slice(50_000, 62_000)]
    shortlist = Shortlist(size)
    for language in languages:
        logits = np.zeros((1, size), np.float32)
        logits[0, language] = 20
        shortlist.update(logits, [0] * 40)
        listed = np.repeat(shortlist.flags([]), 32)
        assert listed[language].all()
        assert listed[:1000].all()


def test_the_assistant_resumes_alike_from_anothers_prompt(pair_of):
    engine = Engine(pair_of("assistant").model, pair_of("assistant").draft)
    options = {"speculation": 3, "temperature": 0, "max_tokens": 12, "ignore_eos": True}
    alone = trace(engine.stream(PROMPTS[1], **options))
    older, stream = engine.stream([7], **options), engine.stream(PROMPTS[1], **options)
    next(older)
    start = trace(itertools.islice(stream, 4))
    internals.set_cache_budget(engine, 1)
    list(older)
    assert engine.status.preemptions
    kv_cache, text = internals.kv_cache(engine), [*PROMPTS[1], *(token for token, _ in alone)]
    internals.set_cache_budget(engine, 1 << 30)
    kv_cache.clear()
    kv_cache.check_out(other := kv_cache.new_sequence(), [1])
    kv_cache.backend.run(other.rows(text, wants_logits=True))
    other.extend(text)
    kv_cache.check_in(other)
    assert start + trace(stream) == alone
