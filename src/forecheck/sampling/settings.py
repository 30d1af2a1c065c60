"""The sampling options of a request, and their validation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass
from typing import Annotated, Any, TypedDict

from forecheck import checks
from forecheck.checkpoints import sampler_order
from forecheck.checks import Option
from forecheck.errors import OptionError


class SamplingOptions(TypedDict, total=False):
    temperature: Annotated[
        float | None, Option("0 is greedy. Default: the model's, or else 1, or 0.8 for GGUF.", 1.0, low=0, high=1e6)
    ]
    top_k: Annotated[int | None, Option("Sample from this many of the likeliest tokens. 0 is no limit.", 0, low=0)]
    top_p: Annotated[
        float | None,
        Option("Sample from the likeliest tokens that add up to this probability.", 1.0, low=0, high=1, above_low=True),
    ]
    min_p: Annotated[
        float | None, Option("Drop tokens below this share of the likeliest token's probability.", 0.0, low=0, high=1)
    ]
    repetition_penalty: Annotated[
        float | None, Option("Above 1, makes tokens of the prompt and the answer less likely.", 1.0, low=0.01, high=100)
    ]
    repetition_window: Annotated[
        int | None, Option("How many of the last tokens the repetition penalty covers. 0 is all.", 0, low=0)
    ]
    frequency_penalty: Annotated[
        float | None, Option("Taken off a token's logit for each use in the answer: -2 to 2.", 0.0, low=-2, high=2)
    ]
    presence_penalty: Annotated[
        float | None, Option("Taken off the logit of each token that the answer has: -2 to 2.", 0.0, low=-2, high=2)
    ]
    logit_bias: Mapping[int, float] | None
    temperature_last: bool | None
    penalties_share_window: bool | None
    samplers: Sequence[str] | str | None


_SWITCHES = ("temperature_last", "penalties_share_window")
_NUMBERS = [(name, float, default) for name, default in checks.declared_options(SamplingOptions, {}).items()]


@dataclass(frozen=True)
class SamplingParams(make_dataclass("Numbers", _NUMBERS, frozen=True)):  # type: ignore[misc]
    """The `SamplingOptions` as attributes, none of them None."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    temperature_last: bool = False  # whether the filters see the scores before the temperature, as in llama.cpp
    # Whether the frequency and presence penalties count in the repetition penalty's window, as in llama.cpp.
    penalties_share_window: bool = False

    @property
    def filters_untempered(self) -> bool:
        """Whether `temperature_last` makes a difference. Top-k keeps the same tokens at any temperature."""
        return bool(self.temperature_last and self.temperature != 1 and (self.top_p < 1 or self.min_p > 0))


def check_sampling(options: Mapping[str, Any], vocab_size: int) -> SamplingParams:
    settings = checks.declared_options(SamplingOptions, options)
    settings |= {name: checks.boolean(name, options.get(name, False)) for name in _SWITCHES}
    if "samplers" in options:
        settings = _apply_samplers_option(settings, options["samplers"])
    # Only a model's own settings have `suppress_tokens`.
    if not isinstance(suppressed := options.get("suppress_tokens", []), list):
        raise checks.invalid_value("suppress_tokens", "a list of token ids", suppressed)
    bans = {
        checks.integer("A token id in suppress_tokens", token, 0, vocab_size - 1): -math.inf for token in suppressed
    }
    return SamplingParams(**settings, logit_bias=_check_bias(options.get("logit_bias", {}), vocab_size) | bans)


@checks.argument("samplers")
def _apply_samplers_option(settings: dict[str, Any], given: object) -> dict[str, Any]:
    """Applies llama.cpp's `samplers` option: a list of the samplers to use, or a string of their letters."""
    if not isinstance(given, str | list | tuple) or not all(isinstance(name, str) for name in given):
        raise checks.invalid_value("samplers", "a list of names, such as ['top_k', 'temperature']", given)
    order = sampler_order.from_letters(given) if isinstance(given, str) else sampler_order.from_names(given)
    # Editors list `infill` in place of the temperature. Forecheck has no such sampler, so it keeps the temperature.
    if "infill" in order and "temperature" not in order:
        order.append("temperature")
    settings = sampler_order.disable_unlisted(settings, order)
    if not sampler_order.is_supported(settings, order):
        raise OptionError(
            "samplers has an order that is not supported. List those that are turned on once each, as in "
            "['penalties', 'top_k', 'top_p', 'min_p', 'temperature']. The temperature may also come before top_p."
        )
    return settings


@checks.argument("logit_bias")
def _check_bias(given: object, vocab_size: int) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise checks.invalid_value("logit_bias", "a mapping from token ids to numbers", given)
    biases = {}
    for key, value in given.items():
        # JSON has no integer keys.
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token = checks.integer("A token id in logit_bias", int(key) if is_digits else key, 0, vocab_size - 1)
        biases[token] = checks.number(f"logit_bias[{token}]", value, -math.inf, 1e9)
    if sum(bias < -1e30 for bias in biases.values()) == vocab_size:
        raise OptionError("logit_bias bans every token. Leave at least one.")
    return {token: -math.inf if bias < -1e30 else bias for token, bias in biases.items()}
