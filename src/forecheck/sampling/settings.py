"""How one request turns logits into a distribution."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from forecheck import checks
from forecheck.errors import OptionError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


SAMPLING_OPTIONS = tuple(option.name for option in fields(Sampling))


def check_sampling(options: Mapping[str, Any], vocab_size: int) -> Sampling:
    given = Sampling(**{name: options[name] for name in SAMPLING_OPTIONS if name in options})
    return Sampling(
        temperature=checks.number("temperature", given.temperature, 0, 1e6),
        top_k=checks.integer("top_k", given.top_k, 0),
        top_p=checks.number("top_p", given.top_p, 0, 1, above_low=True),
        min_p=checks.number("min_p", given.min_p, 0, 1),
        repetition_penalty=checks.number("repetition_penalty", given.repetition_penalty, 0.01, 100),
        frequency_penalty=checks.number("frequency_penalty", given.frequency_penalty, -2, 2),
        presence_penalty=checks.number("presence_penalty", given.presence_penalty, -2, 2),
        logit_bias=_check_bias(given.logit_bias, vocab_size),
    )


@checks.argument("logit_bias")
def _check_bias(given: object, vocab_size: int) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise checks.refusal("logit_bias", "a mapping from token ids to numbers", given)
    biases = {}
    for key, value in given.items():
        # JSON has no integer keys.
        spelled = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token = checks.integer("A token id in logit_bias", int(key) if spelled else key, 0, vocab_size - 1)
        biases[token] = checks.number(f"logit_bias[{token}]", value, -math.inf, 1e9)
    if sum(bias < -1e30 for bias in biases.values()) == vocab_size:
        raise OptionError("logit_bias bans every token. Leave at least one.")
    return {token: -math.inf if bias < -1e30 else bias for token, bias in biases.items()}
