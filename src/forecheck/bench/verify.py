"""Looks for any trace of speculation in a model's output."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from forecheck import Chunk, Engine, EngineInfo, OptionError, PromptError, Result, TokenLogprob
from forecheck.bench.fit import Pick, fit_p_value
from forecheck.bench.ties import ROUNDING, tie_margin

SAMPLES = 2000
# A distribution fails below the first p-value. Below the second, the sample is doubled, twice at most.
_SIGNIFICANCE, _DOUBT = 1e-4, 0.1
_TEMPERATURE = 0.8
# With this filter alone, the reported top logprobs give the exact distribution of each pick.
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
# Its strings look alike but go on differently, so that a guess in another branch has another mask.
_RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "note": {"type": "string"}},
    "additionalProperties": False,
}
_SCHEMA = {
    "type": "array",
    "items": {"anyOf": [_RECORD, {"type": "array", "items": {"type": "string"}}]},
    "minItems": 4,
}


# It is told the check in hand, how many of its prompts or tokens are done, and how many there are.
Progress = Callable[[str, int, int], object]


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
    engine: Engine,
    prompts: Sequence[list[int]],
    max_tokens: int,
    samples: int,
    seed: int,
    rule: dict[str, Any] | None,
    progress: Progress = lambda *_: None,
) -> Iterator[Check]:
    """Runs the checks one by one. `rule` names one accept rule to check in place of the exact two."""
    rules = [rule] if rule else [{"accept": "match"}, {"accept": "rejection"}]
    common = {"max_tokens": max_tokens, "logprobs": 5} | rules[0]
    yield _check_equality("greedy equality", engine, prompts, common | {"temperature": 0}, progress)
    if rules[0]["accept"] != "rejection":  # It promises a distribution, and no particular text.
        yield _check_equality(
            "seeded equality", engine, prompts, common | {"temperature": _TEMPERATURE, "seed": seed}, progress
        )
    if _takes_schemas(engine, prompts[0]):
        sampling = {"temperature": 0 if rules[0]["accept"] == "rejection" else 1, "seed": seed}
        yield _check_equality(
            "equality under a schema", engine, prompts, common | sampling | {"json_schema": _SCHEMA}, progress
        )
    draft = _load_draft(engine.info)
    for options in rules:
        yield _check_distribution(
            engine, draft, prompts, samples, options | {"max_tokens": max_tokens, "seed": seed}, progress
        )


def _takes_schemas(engine: Engine, prompt: list[int]) -> bool:
    try:
        engine.stream(prompt, json_schema=_SCHEMA)
    except OptionError:  # Not with every tokenizer.
        return False
    return True


def _load_draft(info: EngineInfo) -> Engine | None:
    if info.draft is None or info.draft_head:
        return None
    is_gguf = ":" in info.draft or Path(info.draft).expanduser().is_file()
    weights = None if is_gguf else info.draft_weights
    return Engine(info.draft, None, weights=weights, backend=info.backend, device=info.device, threads=info.threads)


def _check_equality(
    name: str, engine: Engine, prompts: Sequence[list[int]], options: dict[str, Any], progress: Progress
) -> Check:
    """Natively, every bit must be equal. PyTorch may round differently, and so part ways at a near-tie."""
    rounding = None if engine.info.backend == "native" else ROUNDING[engine.info.weights]
    runs: list[Result] = []
    margins: list[float] = []
    for number, prompt in enumerate(prompts, 1):
        progress(name, number - 1, len(prompts))
        engine.clear_cache()
        plain = engine.generate(prompt, speculation="off", **options)
        ways: dict[str, dict[str, Any]] = {
            "auto": {},
            "a chain of 4": {"speculation": 4},
            "forced rejections": {"speculation": 5, "drafter": _Saboteur(prompt + plain.token_ids)},
        }
        for way, changes in ways.items():
            runs.append(engine.generate(prompt, **options | changes))
            pairs = enumerate(itertools.zip_longest(plain.logprobs or [], runs[-1].logprobs or []))
            difference = next(((index, *pair) for index, pair in pairs if not _agree(*pair, rounding)), None)
            if difference is None:
                continue
            index, expected, actual = difference
            found = f"{_describe(engine, actual)} instead of {_describe(engine, expected)}"
            if rounding and expected and actual and expected.token_id != actual.token_id:
                text = prompt + plain.token_ids[:index]
                if margin := tie_margin(engine, text, expected.token_id, actual.token_id, options):
                    margins.append(margin)
                    continue
                found += ", which is no near-tie"
            return Check(name, False, f"prompt {number}, token {index + 1}, with {way}: {found}")
    finding = "identical in ids and logprobs" if rounding is None else "equal up to rounding"
    if margins:
        finding += f", but {len(margins)} of {len(runs)} answers parted at a near-tie (within {max(margins):.2g})"
    return _conclude(name, True, finding, runs)


def _agree(expected: TokenLogprob | None, actual: TokenLogprob | None, rounding: float | None) -> bool:
    if rounding is None or expected is None or actual is None:
        return expected == actual
    return expected.token_id == actual.token_id and abs(expected.logprob - actual.logprob) <= rounding


def _check_distribution(
    engine: Engine,
    draft: Engine | None,
    prompts: Sequence[list[int]],
    samples: int,
    options: dict[str, Any],
    progress: Progress,
) -> Check:
    name = f"distribution under {options['accept']}"
    answers = _sample(engine, prompts, options)
    runs: list[Result] = []
    picks: list[Pick] = []
    for wanted in (samples, 2 * samples, 4 * samples):
        while len(picks) < wanted:
            progress(name, len(picks), wanted)
            text, chunks, is_chain = next(answers)
            runs.append(Result.from_chunks(chunks))
            for chunk in chunks:
                # A head's guess is a sample too, so it says something of what was written.
                is_fixed = is_chain and not engine.info.draft_head
                target, guessed = _distribution(chunk), _guessed_distribution(draft, text, chunk, is_fixed)
                if chunk.token_id not in target:
                    return Check(name, False, f"{_describe(engine, chunk.logprob)} is outside the top {_TOP_K}")
                favoured = np.array([guessed.get(token, 0) > chance for token, chance in target.items()])
                picks.append(Pick(np.array(list(target.values())), favoured, list(target).index(chunk.token_id)))
                text.append(chunk.token_id)
        p_value = fit_p_value(picks, options["seed"])
        if not _SIGNIFICANCE <= p_value < _DOUBT:
            break
    passed = p_value >= _SIGNIFICANCE
    finding = f"{'fit' if passed else 'do not fit'} the target's probabilities (p = {p_value:.2g})"
    return _conclude(name, passed, finding, runs)


def _sample(
    engine: Engine, prompts: Sequence[list[int]], options: dict[str, Any]
) -> Iterator[tuple[list[int], list[Chunk], bool]]:
    """Endless prompts with their answers, and whether each was drafted as a chain or by the planner."""
    seeds = itertools.count(options["seed"])
    for prompt in itertools.cycle(prompts):
        for is_chain in (True, False):
            changes: dict[str, Any] = {"seed": next(seeds), "speculation": 4 if is_chain else "auto"}
            yield (
                list(prompt),
                list(engine.stream(prompt, ignore_eos=True, **options | _ONLY_TOP_K | changes)),
                is_chain,
            )


def _distribution(chunk: Chunk) -> dict[int, float]:
    """What the chunk's token should have been drawn from, worked out from its logprobs."""
    assert chunk.logprob
    top = chunk.logprob.top
    last = top[:_TOP_K][-1][1]
    weights = {
        token: math.exp(max(logprob - top[0][1], -500) / _TEMPERATURE) for token, logprob in top if logprob >= last
    }
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()}


def _guessed_distribution(draft: Engine | None, text: list[int], chunk: Chunk, is_chain: bool) -> dict[int, float]:
    """What the drafter expected after `text`, where that is known whichever token was written."""
    if draft:
        try:
            return _distribution(next(draft.stream(text, max_tokens=1, speculation="off", **_ONLY_TOP_K)))
        except PromptError:  # The draft's context or vocabulary is smaller than the target's.
            return {}
    guesses = chunk.discarded[:1] if chunk.origin == "target" else (chunk.token_id,)
    return dict.fromkeys(guesses, 1.0) if is_chain else {}


def _conclude(name: str, passed: bool, finding: str, runs: Sequence[Result]) -> Check:
    tokens, drafted = sum(len(run.token_ids) for run in runs), sum(run.stats.drafted for run in runs)
    if not drafted:
        return Check(name, False, "no guess was checked, so nothing is shown. Use longer answers or a draft.")
    accepted = sum(run.stats.accepted for run in runs)
    return Check(name, passed, f"{tokens} tokens {finding}; {accepted} of {drafted} guesses accepted")


def _describe(engine: Engine, pick: TokenLogprob | None) -> str:
    return f"{engine.decode([pick.token_id])!r} (logprob {pick.logprob:.7g})" if pick else "the end"
