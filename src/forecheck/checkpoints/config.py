"""A model's shape, from config.json. A setting that would change the arithmetic is never ignored."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from forecheck import checks
from forecheck.errors import ModelError, OptionError, UnsupportedModelError

_MAX_SIZE = 1 << 22
# Settings that the architecture's file implements with this one value only.
_FIXED_SETTINGS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
}


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]  # [head_dim / 2]
    tied_head: bool

    @property
    def vocabulary_parameters(self) -> int:
        return self.vocab_size * self.hidden_size * (1 if self.tied_head else 2)

    @property
    def parameters(self) -> int:
        layer_rows = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate_size
        return self.layers * layer_rows * self.hidden_size + self.vocabulary_parameters


def parse_config(raw: Mapping[str, Any], name: str) -> ModelConfig:
    if raw.get("model_type") != "llama":
        raise UnsupportedModelError(
            f"{name} has the architecture {raw.get('model_type')!r}, which is not supported. "
            "Use a model whose model_type is 'llama'."
        )
    try:
        return _parse_llama(_without_nulls(raw), name)
    except OptionError as cause:
        raise ModelError(f"The config.json of {name} is corrupt: {cause}") from None


def _without_nulls(raw: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in raw.items() if value is not None}


def _parse_llama(raw: Mapping[str, Any], name: str) -> ModelConfig:
    def size(key: str, default: int | None = None) -> int:
        return checks.integer(key, raw.get(key, default), 1, _MAX_SIZE)

    # transformers 5 moved every rope setting into `rope_parameters`.
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise checks.refusal("rope_scaling", "an object", rope)
    raw = {**raw, **_without_nulls(rope)}
    for key, supported in _FIXED_SETTINGS.items():
        if raw.get(key, supported) != supported:
            raise UnsupportedModelError(
                f"{name} sets {key} to {raw[key]!r:.60}, which is not supported. "
                "Use a plain Llama model with float weights."
            )

    heads, hidden_size = size("num_attention_heads"), size("hidden_size")
    kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise checks.refusal("num_key_value_heads", f"a divisor of {heads}", kv_heads)
    if head_dim % 2 or head_dim * heads > _MAX_SIZE:
        raise checks.refusal("head_dim", f"even and at most {_MAX_SIZE // heads}", head_dim)
    return ModelConfig(
        architecture=raw["model_type"],
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size("intermediate_size"),
        layers=size("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=checks.integer("max_position_embeddings", raw.get("max_position_embeddings", 2048), 2),
        norm_epsilon=checks.number("rms_norm_eps", raw.get("rms_norm_eps", 1e-6), 0, 1),
        rope_frequencies=_rope_frequencies(raw, head_dim, name),
        tied_head=checks.boolean("tie_word_embeddings", raw.get("tie_word_embeddings", False)),
    )


def _rope_frequencies(raw: Mapping[str, Any], head_dim: int, name: str) -> tuple[float, ...]:
    def positive(key: str, default: float | None = None) -> float:
        return checks.number(key, raw.get(key, default), 1e-6, 1e30)

    frequencies = positive("rope_theta", 10000.0) ** (-np.arange(0, head_dim, 2) / head_dim)
    match raw.get("rope_type", raw.get("type", "default")):
        case "default":
            pass
        case "linear":
            frequencies /= positive("factor")
        case "llama3":
            # Slow waves are stretched by `factor`, fast ones are kept, and those between are blended.
            low, high = positive("low_freq_factor"), positive("high_freq_factor")
            turns = frequencies * positive("original_max_position_embeddings") / (2 * math.pi)
            kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
            frequencies *= kept + (1 - kept) / positive("factor")
        case other:
            raise UnsupportedModelError(
                f"{name} has the rope type {other!r}, which is not supported. "
                "Use a model with default, linear or llama3 rope."
            )
    return tuple(frequencies.tolist())
