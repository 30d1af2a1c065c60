"""Looks for any trace of speculation in a model's output."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forecheck import Engine, Result, TokenLogprob

# Each statistical test wrongly fails about this often.
SIGNIFICANCE = 1e-4
_TEMPERATURE = 0.8
# With this filter alone, the reported top logprobs give the exact distribution of each pick.
_TOP_K = 20
_ONLY_TOP_K: dict[str, Any] = {
    "temperature": _TEMPERATURE,
    "top_k": _TOP_K,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "logprobs": _TOP_K + 5,  # with room for ties
}


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


class _Saboteur:
    """Replays a known answer with an error at a different offset in each pass."""

    def __init__(self, text: list[int]) -> None:
        self._text = text
        self._offsets = itertools.cycle(range(6))

    def propose(self, tokens: Sequence[int], limit: int) -> list[int]:
        wrong = next(self._offsets)
        guesses = self._text[len(tokens) : len(tokens) + limit]
        return [abs(token - 1) if offset == wrong else token for offset, token in enumerate(guesses)]


def verify(
    engine: Engine, prompts: Sequence[list[int]], max_tokens: int, samples: int, seed: int, rule: dict[str, Any] | None
) -> Iterator[Check]:
    """Runs the checks one by one. `rule` names one accept rule to check in place of the exact two."""
    rules = [rule] if rule else [{"accept": "match"}, {"accept": "rejection"}]
    common = {"max_tokens": max_tokens, "logprobs": 5} | rules[0]
    yield _check_equality("greedy equality", engine, prompts, common | {"temperature": 0})
    if rules[0]["accept"] != "rejection":  # It promises a distribution, and no particular text.
        yield _check_equality("seeded equality", engine, prompts, common | {"temperature": _TEMPERATURE, "seed": seed})
    for options in rules:
        yield _check_distribution(engine, prompts, max_tokens, samples, seed, options)


def _check_equality(name: str, engine: Engine, prompts: Sequence[list[int]], options: dict[str, Any]) -> Check:
    runs: list[Result] = []
    for number, prompt in enumerate(prompts, 1):
        engine.clear_cache()
        plain = engine.generate(prompt, speculation="off", **options)
        ways: dict[str, dict[str, Any]] = {
            "auto": {},
            "a chain of 4": {"speculation": 4},
            "forced rejections": {"speculation": 5, "drafter": _Saboteur(prompt + plain.token_ids)},
        }
        for way, changes in ways.items():
            runs.append(engine.generate(prompt, **options | changes))
            pairs = itertools.zip_longest(plain.logprobs or [], runs[-1].logprobs or [])
            for position, (expected, actual) in enumerate(pairs, 1):
                if expected != actual:
                    found = f"{_describe(engine, actual)} instead of {_describe(engine, expected)}"
                    return Check(name, False, f"prompt {number}, token {position}, with {way}: {found}")
    return _conclude(name, True, "identical in ids and logprobs", runs)


def _check_distribution(
    engine: Engine, prompts: Sequence[list[int]], max_tokens: int, samples: int, seed: int, rule: dict[str, Any]
) -> Check:
    runs: list[Result] = []
    picks: list[TokenLogprob] = []
    options = rule | _ONLY_TOP_K
    while len(picks) < samples:
        prompt, speculation = prompts[len(runs) // 2 % len(prompts)], (4, "auto")[len(runs) % 2]
        options |= {"seed": seed + len(runs), "speculation": speculation}
        runs.append(engine.generate(prompt, max_tokens=max_tokens, ignore_eos=True, **options))
        picks += runs[-1].logprobs or []
    p_value = fit_p_value(picks, _TEMPERATURE, _TOP_K, seed)
    verdict = "fit" if p_value >= SIGNIFICANCE else "do not fit"
    finding = f"{verdict} the target's probabilities (p = {p_value:.2g})"
    return _conclude(f"distribution under {rule['accept']}", p_value >= SIGNIFICANCE, finding, runs)


def fit_p_value(picks: Sequence[TokenLogprob], temperature: float, top_k: int, seed: int) -> float:
    """How plausible it is that each pick was drawn from its own top-k distribution.

    Every position has a different distribution, so two tests pool them. A pick's rank, with ties
    broken at random, is uniform (Kolmogorov-Smirnov). And the picks are, in sum, as surprising as
    expected (a z-test), which is the keener test of a rule that favours likely tokens.
    """
    random, ranks, excess, variance = np.random.default_rng(abs(seed)), [], 0.0, 0.0
    for pick in picks:
        ids, logprobs = map(np.array, zip(*pick.top, strict=True))
        scores = logprobs[logprobs >= logprobs[:top_k][-1]] / temperature
        scores -= np.logaddexp.reduce(scores)
        if pick.token_id not in ids[: scores.size]:
            return 0.0
        probabilities, index = np.exp(scores), ids.tolist().index(pick.token_id)
        ranks.append(probabilities[:index].sum() + random.random() * probabilities[index])
        deviations = scores - (probabilities * scores).sum()
        excess += deviations[index]
        variance += (probabilities * deviations**2).sum()
    count = len(ranks)
    distance = np.abs(np.sort(ranks) - (np.arange(count) + 0.5) / count).max() + 0.5 / count
    rank_p = 2 * math.exp(-2 * count * distance**2)
    # The 1 keeps a single rare pick in otherwise certain text from looking like proof.
    surprise_p = math.erfc(abs(excess) / math.sqrt(2 * (variance + 1)))
    return min(1.0, 2 * min(rank_p, surprise_p))


def _conclude(name: str, passed: bool, finding: str, runs: Sequence[Result]) -> Check:
    tokens, drafted = sum(len(run.token_ids) for run in runs), sum(run.stats.drafted for run in runs)
    if not drafted:
        return Check(name, False, "no guess was checked, so nothing is shown. Use longer answers or a draft.")
    accepted = sum(run.stats.accepted for run in runs)
    return Check(name, passed, f"{tokens} tokens {finding}; {accepted} of {drafted} guesses accepted")


def _describe(engine: Engine, pick: TokenLogprob | None) -> str:
    return f"{engine.decode([pick.token_id])!r} (logprob {pick.logprob:.7g})" if pick else "the end"
