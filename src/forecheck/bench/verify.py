"""The checks of `forecheck verify`: speculation must change neither the tokens nor their distribution."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from forecheck import Chunk, Engine, EngineInfo, OptionError, PromptError, Result, TokenLogprob
from forecheck.bench.goodness_of_fit import SampledToken, goodness_of_fit_p_value
from forecheck.bench.near_ties import LOGPROB_TOLERANCE, tie_margin
from forecheck.bench.records import Content

SAMPLES = 2000
# A distribution fails below the first p-value. Below the second, the sample is doubled, twice at most.
_SIGNIFICANCE, _RETEST_BELOW = 1e-4, 0.1
_TEMPERATURE = 0.8
# With this filter alone, the reported top logprobs give the exact distribution of each token.
_TOP_K = 20
_ONLY_TOP_K: dict[str, Any] = {
    "temperature": _TEMPERATURE,
    "top_k": _TOP_K,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "stop": [],
    "logprobs": 4 * _TOP_K,  # with room for ties, which 16-bit logits have many of
}
# The schema's strings look alike but continue differently, so each branch of a draft tree has its own token mask.
_OBJECT_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "note": {"type": "string"}},
    "additionalProperties": False,
}
_SCHEMA = {
    "type": "array",
    "items": {"anyOf": [_OBJECT_SCHEMA, {"type": "array", "items": {"type": "string"}}]},
    "minItems": 4,
}


# A progress callback gets the check's name, the number of prompts or tokens done, and their total.
Progress = Callable[[str, int, int], object]
Prompts = Sequence[Content]  # token ids, or conversations that have images, which ids would lose


@dataclass(frozen=True)
class CheckResult:
    name: str
    passed: bool
    detail: str


class _CorruptedReplayDrafter:
    """Replays a known answer with an error at a different offset in each pass."""

    def __init__(self, text: list[int]) -> None:
        self._text = text
        self._offsets = itertools.cycle(range(6))

    def propose(self, tokens: Sequence[int], limit: int) -> list[int]:
        wrong = next(self._offsets)
        guesses = self._text[len(tokens) : len(tokens) + limit]
        return [abs(token - 1) if offset == wrong else token for offset, token in enumerate(guesses)]


def verify(
    engine: Engine,
    prompts: Prompts,
    max_tokens: int,
    samples: int,
    seed: int,
    rule: dict[str, Any] | None,
    progress: Progress = lambda *_: None,
) -> Iterator[CheckResult]:
    """Runs the checks one by one. `rule` names one accept rule to check in place of the exact two."""
    rules = [rule] if rule else [{"accept": "match"}, {"accept": "rejection"}]
    common = {"max_tokens": max_tokens, "logprobs": 5} | rules[0]
    check_equality = partial(_check_equality, engine, prompts, progress)
    yield check_equality("greedy equality", common | {"temperature": 0})
    if rules[0]["accept"] != "rejection":  # Rejection sampling promises a distribution, not a particular text.
        yield check_equality("seeded equality", common | {"temperature": _TEMPERATURE, "seed": seed})
    if _supports_schemas(engine, prompts[0]):
        sampling = {"temperature": 0 if rules[0]["accept"] == "rejection" else 1, "seed": seed}
        yield check_equality("equality under a schema", common | sampling | {"json_schema": _SCHEMA})
    draft = _load_draft(engine.info)
    for options in rules:
        seeded = options | {"max_tokens": max_tokens, "seed": seed}
        yield _check_distribution(engine, draft, prompts, samples, seeded, progress)


def _supports_schemas(engine: Engine, prompt: Content) -> bool:
    try:
        engine.stream(prompt, json_schema=_SCHEMA)
    except OptionError:  # Some tokenizers cannot be used with grammars.
        return False
    return True


def _load_draft(info: EngineInfo) -> Engine | None:
    if info.draft is None or info.draft_head:
        return None
    path = Path(info.draft).expanduser()
    is_gguf = ":" in info.draft.removeprefix(path.drive) or path.is_file()
    weights = None if is_gguf else info.draft_weights
    return Engine(info.draft, None, weights=weights, backend=info.backend, device=info.device, threads=info.threads)


def _check_equality(
    engine: Engine, prompts: Prompts, progress: Progress, name: str, options: dict[str, Any]
) -> CheckResult:
    """Compares speculative with plain decoding: bit for bit natively, and up to near-ties on PyTorch."""
    rounding = None if engine.info.backend == "native" else LOGPROB_TOLERANCE[engine.info.weights]
    runs: list[Result] = []
    margins: list[float] = []
    for number, prompt in enumerate(prompts, 1):
        progress(name, number - 1, len(prompts))
        engine.clear_cache()
        plain, tokens = engine.generate(prompt, speculation="off", **options), engine.encode(prompt)
        modes: dict[str, dict[str, Any]] = {
            "auto": {},
            "a chain of 4": {"speculation": 4},
            "forced rejections": {"speculation": 5, "drafter": _CorruptedReplayDrafter(tokens + plain.token_ids)},
        }
        for mode, changes in modes.items():
            runs.append(engine.generate(prompt, **options | changes))
            pairs = enumerate(itertools.zip_longest(plain.logprobs or [], runs[-1].logprobs or []))
            difference = next(((index, *pair) for index, pair in pairs if not _agree(*pair, rounding)), None)
            if difference is None:
                continue
            index, expected, actual = difference
            found = f"{_describe_token(engine, actual)} instead of {_describe_token(engine, expected)}"
            if rounding and expected and actual and expected.token_id != actual.token_id:
                answer = plain.token_ids[:index]
                if margin := tie_margin(engine, tokens, answer, expected.token_id, actual.token_id, options):
                    margins.append(margin)
                    continue
                found += ", which is no near-tie"
            return CheckResult(name, False, f"prompt {number}, token {index + 1}, with {mode}: {found}")
    finding = "identical in ids and logprobs" if rounding is None else "equal up to rounding"
    if margins:
        finding += f", but {len(margins)} of {len(runs)} answers parted at a near-tie (within {max(margins):.2g})"
    return _make_result(name, True, finding, runs)


def _agree(expected: TokenLogprob | None, actual: TokenLogprob | None, rounding: float | None) -> bool:
    if rounding is None or expected is None or actual is None:
        return expected == actual
    return expected.token_id == actual.token_id and abs(expected.logprob - actual.logprob) <= rounding


def _check_distribution(
    engine: Engine, draft: Engine | None, prompts: Prompts, samples: int, options: dict[str, Any], progress: Progress
) -> CheckResult:
    name = f"distribution under {options['accept']}"
    answers = _sample_answers(engine, prompts, options)
    runs: list[Result] = []
    sampled: list[SampledToken] = []
    for wanted in (samples, 2 * samples, 4 * samples):
        while len(sampled) < wanted:
            progress(name, len(sampled), wanted)
            text, chunks, is_chain = next(answers)
            runs.append(Result.from_chunks(chunks))
            for chunk in chunks:
                # A head samples its guess, so that guess is not independent of the target's token.
                is_fixed = is_chain and not engine.info.draft_head
                target, draft_probs = _distribution(chunk), _draft_distribution(draft, text, chunk, is_fixed)
                if chunk.token_id not in target:
                    outlier = _describe_token(engine, chunk.logprob)
                    return CheckResult(name, False, f"{outlier} is outside the top {_TOP_K}")
                favoured = np.array([draft_probs.get(token, 0) > probability for token, probability in target.items()])
                index = list(target).index(chunk.token_id)
                sampled.append(SampledToken(np.array(list(target.values())), favoured, index))
                text.append(chunk.token_id)
        p_value = goodness_of_fit_p_value(sampled, options["seed"])
        if not _SIGNIFICANCE <= p_value < _RETEST_BELOW:
            break
    passed = p_value >= _SIGNIFICANCE
    finding = f"{'fit' if passed else 'do not fit'} the target's probabilities (p = {p_value:.2g})"
    return _make_result(name, passed, finding, runs)


def _sample_answers(
    engine: Engine, prompts: Prompts, options: dict[str, Any]
) -> Iterator[tuple[list[int], list[Chunk], bool]]:
    """Yields without end a prompt, its answer, and whether a fixed chain drafted it rather than the planner."""
    seeds = itertools.count(options["seed"])
    for prompt in itertools.cycle(prompts):
        for is_chain in (True, False):
            changes: dict[str, Any] = {"seed": next(seeds), "speculation": 4 if is_chain else "auto"}
            chunks = list(engine.stream(prompt, ignore_eos=True, **options | _ONLY_TOP_K | changes))
            yield engine.encode(prompt), chunks, is_chain


def _distribution(chunk: Chunk) -> dict[int, float]:
    """The distribution that the chunk's token should have been drawn from, computed from its logprobs."""
    assert chunk.logprob
    top = chunk.logprob.top
    last = top[:_TOP_K][-1][1]
    weights = {
        token: math.exp(max(logprob - top[0][1], -500) / _TEMPERATURE) for token, logprob in top if logprob >= last
    }
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()}


def _draft_distribution(draft: Engine | None, text: list[int], chunk: Chunk, is_chain: bool) -> dict[int, float]:
    """The drafter's distribution after `text`, or {} if it cannot be known independently of the chunk's token."""
    if draft:
        try:
            return _distribution(next(draft.stream(text, max_tokens=1, speculation="off", **_ONLY_TOP_K)))
        except PromptError:  # The draft's context or vocabulary is smaller than the target's.
            return {}
    guesses = chunk.discarded[:1] if chunk.origin == "target" else (chunk.token_id,)
    return dict.fromkeys(guesses, 1.0) if is_chain else {}


def _make_result(name: str, passed: bool, finding: str, runs: Sequence[Result]) -> CheckResult:
    tokens, drafted = sum(len(run.token_ids) for run in runs), sum(run.stats.drafted for run in runs)
    if not drafted:
        return CheckResult(name, False, "no guess was checked, so nothing is shown. Use longer answers or a draft.")
    accepted = sum(run.stats.accepted for run in runs)
    return CheckResult(name, passed, f"{tokens} tokens {finding}; {accepted} of {drafted} guesses accepted")


def _describe_token(engine: Engine, logprob: TokenLogprob | None) -> str:
    return f"{engine.decode([logprob.token_id])!r} (logprob {logprob.logprob:.7g})" if logprob else "the end"
