"""Penalties, filters and noise, against transformers and SciPy."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from forecheck import _core
from forecheck.sampling.filters import filtered
from forecheck.sampling.logprobs import token_logprob
from forecheck.sampling.noise import stream_key
from forecheck.sampling.penalties import Penalties
from forecheck.sampling.rules import MatchRule
from forecheck.sampling.settings import SamplingParams
from support.operations import PATHS
from support.statistics import reference_distribution

SIZE = 300
tokens = st.lists(st.integers(0, 9), max_size=12)
samplings = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0.05, 0.7, 1.0, 4.0]),
    top_k=st.sampled_from([0, 1, 7, 1000]),
    top_p=st.sampled_from([0.01, 0.5, 0.93, 1.0]),
    min_p=st.sampled_from([0.0, 0.04, 1.0]),
    repetition_penalty=st.sampled_from([0.5, 1.0, 1.7]),
    repetition_window=st.sampled_from([0, 0, 1, 5]),
    frequency_penalty=st.sampled_from([-1.0, 0.0, 0.6]),
    presence_penalty=st.sampled_from([-2.0, 0.0, 1.1]),
    logit_bias=st.dictionaries(st.integers(0, 9), st.sampled_from([-np.inf, -3.0, 5.0])),
    temperature_last=st.booleans(),
    penalties_share_window=st.booleans(),
)


def gumbel(seed, position, ids):
    return _core.gumbel(stream_key(seed, position), ids)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(samplings, tokens, tokens, tokens, st.integers(0, 1000))
def test_the_distribution_is_that_of_transformers(sampling, prompt, answer, path, seed):
    logits = (np.random.default_rng(seed).normal(size=SIZE) * 3).astype(np.float32)
    penalties, untouched = Penalties(sampling, prompt, SIZE), logits.copy()
    for token in answer:
        penalties.record(token)
    actual = filtered(penalties.apply(logits, path), sampling).probabilities_of(np.arange(SIZE))
    np.testing.assert_allclose(actual, reference_distribution(logits, prompt, answer + path, sampling), atol=1e-4)
    np.testing.assert_array_equal(logits, untouched)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(samplings, st.integers(0, 1000))
def test_match_picks_the_best_of_the_whole_distribution_plus_noise(sampling, seed):
    logits = (np.random.default_rng(seed).normal(size=SIZE) * 3).astype(np.float32)
    ids, scores = filtered(logits, sampling)
    assert MatchRule(sampling, seed).choose(logits, 5, [], None) == ids[np.argmax(scores + gumbel(seed, 5, ids))]


def sorted_nucleus(logits, sampling):
    """The ids that top-k and top-p keep, by their definition: a full sort, in float64."""
    ranked = np.argsort(-logits, kind="stable")
    ranked = ranked[logits[ranked] >= logits[ranked[sampling.top_k - 1]]]
    totals = special.softmax(logits[ranked].astype(float) / sampling.temperature).cumsum()
    return np.sort(ranked[: totals.searchsorted(sampling.top_p) + 1])


@pytest.mark.parametrize("top_k", [0, 40, 5000])
@pytest.mark.parametrize("top_p", [0.3, 0.9, 0.99])
@pytest.mark.parametrize("spread", [0.5, 3, 8])
@pytest.mark.parametrize("path", PATHS)
def test_the_nucleus_of_a_large_vocabulary_with_ties_and_banned_tokens(monkeypatch, path, top_k, top_p, spread):
    monkeypatch.setenv("FORECHECK_ISA", path)
    random, sampling = np.random.default_rng(0), SamplingParams(temperature=0.8, top_k=top_k, top_p=top_p)
    logits = (random.normal(size=151_669) * spread).astype(np.float16).astype(np.float32)
    logits[random.integers(logits.size, size=1000)] = -np.inf
    logits[-1] = logits.max()
    np.testing.assert_array_equal(filtered(logits, sampling).ids, sorted_nucleus(logits, sampling))


@pytest.mark.parametrize("margin", [0, 3])
@pytest.mark.parametrize("spread", [0, 1, 6])
def test_no_token_that_noise_could_favour_is_passed_over(spread, margin):
    logits = (np.random.default_rng(1).normal(size=5003) * spread).astype(np.float32)
    for position in range(200):
        noisy = logits + gumbel(7, position, np.arange(logits.size))
        kept = filtered(logits, SamplingParams(), key=stream_key(7, position), margin=margin)
        np.testing.assert_array_equal(kept.ids, np.flatnonzero(noisy >= noisy.max() - margin))


@pytest.mark.parametrize("scores", [[], [np.inf, 0], [-np.inf] * 40, [np.nan] * 40])
def test_scores_without_a_finite_best_are_refused(scores):
    with pytest.raises(ValueError, match="score"):
        filtered(np.array(scores, np.float32), SamplingParams(top_p=0.5))


@pytest.mark.parametrize("varied", ["id", "position", "seed"])
def test_noise_is_gumbel_and_uncorrelated(varied):
    if varied == "id":
        noise = gumbel(1, 5, np.arange(20000))
    else:
        keys = [(1, i) if varied == "position" else (i - 2000, 1) for i in range(4000)]
        noise = np.concatenate([gumbel(*key, np.array([0])) for key in keys])
    assert stats.kstest(noise, stats.gumbel_r.cdf).pvalue > 0.001
    assert stats.pearsonr(noise[1:], noise[:-1]).pvalue > 0.001


def test_noise_does_not_depend_on_the_other_ids():
    assert gumbel(1, 5, np.array([3, 900])).tolist() == gumbel(1, 5, np.arange(1000))[[3, 900]].tolist()


def test_match_draws_from_the_softmax():
    scores, rule = np.array([0, 1, -2, 2.5, 1, -4], np.float32), MatchRule(SamplingParams(temperature=1.5), seed=0)
    counts = Counter(rule.choose(scores, position, [], None) for position in range(10000))
    expected = special.softmax(scores.astype(float) / 1.5) * 10000
    assert stats.chisquare([counts[i] for i in range(6)], expected).pvalue > 0.001


def test_logprobs_are_sorted_with_ties_by_id():
    logits = np.array([1, 3, 3, -2, 1, 0], np.float32)
    expected, entry = special.log_softmax(logits.astype(float)), token_logprob(logits, 3, 3)
    assert [token for token, _ in entry.top] == [1, 2, 0]
    assert [entry.logprob, *(logprob for _, logprob in entry.top)] == pytest.approx(expected[[3, 1, 2, 0]])
    assert token_logprob(logits, 3, 0).top == []


def test_logprobs_come_before_penalties_and_filters(engine):
    options = {"max_tokens": 1, "logprobs": 4}
    shaped = engine.generate("hello", temperature=0.3, top_k=2, logit_bias={9: 50}, repetition_penalty=2, **options)
    assert shaped.token_ids == [9]
    assert shaped.logprobs[0].top == engine.generate("hello", **options).logprobs[0].top


@pytest.mark.parametrize("size", [1, 3, 500])
def test_the_cores_short_lists_agree_with_numpy(size):
    random = np.random.default_rng(size)
    ids, scores = np.sort(random.choice(1000, size, replace=False)), -random.integers(0, 200, size).astype(np.float64)
    np.testing.assert_allclose(_core.softmax(scores), np.exp(scores) / np.exp(scores).sum())
    assert _core.best_ids(ids, scores, 4) == ids[np.argsort(-scores, kind="stable")[:4]].tolist()
    assert _core.values_at(ids, scores, range(1001)) == np.bincount(ids, scores, 1001).tolist()
