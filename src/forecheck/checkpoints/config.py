"""A model's shape, from config.json. A setting that would change the arithmetic is never ignored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from forecheck import checks
from forecheck.checkpoints.rope import Rope, parse_rope
from forecheck.errors import ModelError, OptionError, UnsupportedModelError

Settings = Mapping[str, Any]

_MAX_SIZE = 1 << 22
_FULL, _SLIDING = "full_attention", "sliding_attention"
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
# The architectures, each with what transformers assumes of a key that a config leaves out.
_DEFAULTS: dict[str, Settings] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma3_text": {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "rope_theta": 1e6,
    },
    "gpt2": {"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
}
_TANH_GELU = ["gelu_pytorch_tanh", "gelu_new", "gelu_fast"]
# Settings that are implemented with these values only.
_FIXED: dict[str, list[object]] = {
    "quantization_config": [],
    "per_layer_config": [{}],
    "is_causal": [True],
    "use_bidirectional_attention": [False],
    "add_cross_attention": [False],
    "partial_rotary_factor": [1],
    "rope_interleaved": [False],
    "attn_logit_softcapping": [],
    "final_logit_softcapping": [],
}


class Attention(NamedTuple):
    """How one layer attends."""

    scale: float
    window: int | None = None  # the positions that a token sees, its own included
    rope_frequencies: tuple[float, ...] = ()  # [head_dim / 2]


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    attention: tuple[Attention, ...]  # [layers]
    context: int
    norm_epsilon: float
    tied_head: bool
    attention_bias: bool = False
    mlp_bias: bool = False
    mlp_matrices: int = 3

    @property
    def layers(self) -> int:
        return len(self.attention)

    @property
    def vocabulary_parameters(self) -> int:
        return self.vocab_size * self.hidden_size * (1 if self.tied_head else 2)

    @property
    def parameters(self) -> int:
        layer_rows = 2 * (self.heads + self.kv_heads) * self.head_dim + self.mlp_matrices * self.intermediate_size
        return self.layers * layer_rows * self.hidden_size + self.vocabulary_parameters


def parse_config(raw: Settings, name: str) -> ModelConfig:
    # The larger Gemma 3 models have a vision tower too, which text does not pass through.
    if raw.get("model_type") == "gemma3" and isinstance(raw.get("text_config"), dict):
        raw = {**raw, **raw["text_config"], "model_type": "gemma3_text"}
    architecture = raw.get("model_type")
    if not isinstance(architecture, str) or architecture not in _DEFAULTS:
        raise UnsupportedModelError(
            f"{name} has the architecture {architecture!r:.60}, and the native backend has {', '.join(_DEFAULTS)}."
        )
    settings = _without_nulls({**_DEFAULTS[architecture], **raw})
    try:
        _refuse_others(settings, _FIXED, name)
        return _parse_gpt2(settings, name) if architecture == "gpt2" else _parse_rotary(settings, name)
    except OptionError as cause:
        raise ModelError(f"The configuration of {name} is corrupt: {cause}") from None


def _parse_gpt2(settings: Settings, name: str) -> ModelConfig:
    _refuse_others(settings, {"activation_function": [*_TANH_GELU]}, name)
    width, heads, layers = (_size(settings, key) for key in ("n_embd", "n_head", "n_layer"))
    if width % heads:
        raise checks.refusal("n_head", f"a divisor of {width}", heads)
    scale = (width // heads) ** -0.5 if _flag(settings, "scale_attn_weights", True) else 1.0
    by_depth = _flag(settings, "scale_attn_by_inverse_layer_idx")
    return ModelConfig(
        architecture="gpt2",
        vocab_size=_size(settings, "vocab_size"),
        hidden_size=width,
        intermediate_size=_size(settings, "n_inner", 4 * width),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        attention=tuple(Attention(scale / depth if by_depth else scale) for depth in range(1, layers + 1)),
        context=checks.integer("n_positions", settings.get("n_positions"), 2, _MAX_SIZE),
        norm_epsilon=checks.number("layer_norm_epsilon", settings.get("layer_norm_epsilon"), 0, 1),
        tied_head=_flag(settings, "tie_word_embeddings"),
        mlp_matrices=2,
    )


def _parse_rotary(settings: Settings, name: str) -> ModelConfig:
    """Llama and its descendants."""
    is_gemma = settings["model_type"] == "gemma3_text"
    _refuse_others(settings, {"hidden_activation": [*_TANH_GELU]} if is_gemma else {"hidden_act": ["silu"]}, name)
    heads, width = _size(settings, "num_attention_heads"), _size(settings, "hidden_size")
    kv_heads, head_dim = _size(settings, "num_key_value_heads", heads), _size(settings, "head_dim", width // heads)
    if heads % kv_heads:
        raise checks.refusal("num_key_value_heads", f"a divisor of {heads}", kv_heads)
    if head_dim % 2 or head_dim * heads > _MAX_SIZE:
        raise checks.refusal("head_dim", f"even and at most {_MAX_SIZE // heads}", head_dim)
    context = checks.integer("max_position_embeddings", settings.get("max_position_embeddings"), 2, 2**53)
    scalar = settings.get("query_pre_attn_scalar") if is_gemma else head_dim
    scale = checks.number("query_pre_attn_scalar", scalar, 1e-6, 1e30) ** -0.5

    def rope(kind: str) -> Rope:
        own = _rope_settings(settings, kind)
        _refuse_others(own, _FIXED, name)
        return parse_rope({**own, "max_position_embeddings": context}, head_dim, name)

    kinds = _layer_kinds(settings, context, name)
    ropes = {kind: rope(kind) for kind in set(kinds)}
    by_kind = {
        kind: Attention(scale * gain**2, _size(settings, "sliding_window") if kind == _SLIDING else None, frequencies)
        for kind, (frequencies, gain, _) in ropes.items()
    }
    return ModelConfig(
        architecture=settings["model_type"],
        vocab_size=_size(settings, "vocab_size"),
        hidden_size=width,
        intermediate_size=_size(settings, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        attention=tuple(map(by_kind.__getitem__, kinds)),
        context=max(own.context for own in ropes.values()),
        norm_epsilon=checks.number("rms_norm_eps", settings.get("rms_norm_eps", 1e-6), 0, 1),
        tied_head=_flag(settings, "tie_word_embeddings"),
        attention_bias=_flag(settings, "attention_bias"),
        mlp_bias=_flag(settings, "mlp_bias"),
    )


def _layer_kinds(settings: Settings, context: int, name: str) -> list[str]:
    layers, listed = _size(settings, "num_hidden_layers"), settings.get("layer_types")
    if listed is not None:
        if not isinstance(listed, list) or len(listed) != layers:
            raise checks.refusal("layer_types", f"a list of {layers} kinds", listed)
        for kind in listed:
            _refuse_others({"layer_types": kind}, {"layer_types": [_FULL, _SLIDING]}, name)
        return listed
    match settings["model_type"] if "sliding_window" in settings else None:
        case "mistral":
            return [_SLIDING] * layers
        case "gemma3_text":
            period = _size(settings, "sliding_window_pattern", 6)
            return [_SLIDING if depth % period else _FULL for depth in range(1, layers + 1)]
        case "qwen2" | "qwen3" if _flag(settings, "use_sliding_window"):
            first = checks.integer("max_window_layers", settings.get("max_window_layers"), 0)
            return [_FULL if layer < first else _SLIDING for layer in range(layers)]
        case "llama" if _size(settings, "sliding_window") < context:
            _refuse_others(settings, {"sliding_window": []}, name)
    return [_FULL] * layers


def _rope_settings(settings: Settings, kind: str) -> Settings:
    """transformers 5 moved these into `rope_parameters`, which may have an entry for each kind of layer."""

    def section(parent: Settings, key: str) -> dict[str, Any]:
        if not isinstance(found := parent.get(key, {}), dict):
            raise checks.refusal(key, "an object", found)
        return _without_nulls(found)

    scaling, parameters = section(settings, "rope_scaling"), section(settings, "rope_parameters")
    if settings["model_type"] != "gemma3_text":
        return {**settings, **(scaling or parameters)}
    # Gemma's sliding layers have a rope of their own, which is never scaled.
    own = {"rope_theta": settings.get("rope_local_base_freq", 1e4)} if kind == _SLIDING else {}
    return {**settings, **own, **section(parameters, kind), **({} if own else scaling)}


def _refuse_others(settings: Settings, allowed: Mapping[str, list[object]], name: str) -> None:
    for key, values in allowed.items():
        if key in settings and settings[key] not in values:
            raise UnsupportedModelError(f"{name} sets {key} to {settings[key]!r:.60}, which the native backend lacks.")


def _without_nulls(raw: Settings) -> dict[str, Any]:
    return {key: value for key, value in raw.items() if value is not None}


def _size(settings: Settings, key: str, default: int | None = None) -> int:
    return checks.integer(key, settings.get(key, default), 1, _MAX_SIZE)


def _flag(settings: Settings, key: str, default: bool = False) -> bool:
    return checks.boolean(key, settings.get(key, default))
