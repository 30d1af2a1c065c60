"""Translates GGUF metadata into the terms of config.json and generation_config.json.

A setting of the architecture that is left over may change the arithmetic, so it is refused unless it is known not to.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import LlamaFileType

from forecheck.checkpoints.gguf.header import StoredTensor
from forecheck.checkpoints.gguf.metadata import Metadata, Scalar
from forecheck.checkpoints.gguf.tensors import NAMES, ROPE_DIVISORS, read_vector
from forecheck.checkpoints.source import damaged
from forecheck.errors import ModelError

# The tensors and the tokenizer say the same, or these have no bearing on the logits of these architectures.
_REMARKS = {
    "vocab_size",
    "embedding_length_out",
    "tensor_data_layout",
    "use_parallel_residual",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
}
# Settings that are not implemented, with the values that turn them off. Zero is not always one of those.
_NEUTRAL_VALUES: dict[str, tuple[int | str, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (True,),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "attention.sliding_window_pattern": (0,),
    "attention.temperature_length": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "classifier.pooling_type": (0,),
    "classifier_free_guidance": (False,),
    "embedding_scale": (0, 1),
    "expert_count": (0,),
    "expert_feed_forward_length": (0,),
    "expert_group_count": (0,),
    "expert_group_used_count": (0,),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_used_count": (0,),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "pooling_type": (0,),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "rope.section_order": ("tyxz",),
}
_YARN_KEYS = {"attention_factor": "yarn_attn_factor", "beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
_SAMPLING_KEYS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}
_MAX_SIZE = 1 << 24
# Files do not record these, so they are what llama.cpp assumes.
_GEMMA3_WINDOW_PERIOD = 6
_GEMMA3_27B_LAYERS = 62


class _Settings:
    """The keys under the architecture's name. It remembers which of them nobody has asked for."""

    def __init__(self, metadata: Metadata) -> None:
        self.architecture = architecture(metadata)
        self._metadata = metadata
        self._prefix = f"{self.architecture}."
        self._unread = {key.removeprefix(self._prefix) for key in metadata.values if key.startswith(self._prefix)}

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._metadata.values

    def get(self, key: str, kind: type[Scalar], default: Scalar | None = None) -> Scalar:
        if self._is_list(key):
            raise self.unsupported(key)
        self._unread.discard(key)
        return self._metadata.get(self._prefix + key, kind, default)

    def size(self, key: str, default: int | None = None, limit: int = _MAX_SIZE) -> int:
        if not 1 <= (size := self.get(key, int, default)) <= limit:
            raise self._metadata.refusal(self._prefix + key, f"from 1 to {limit}")
        return size

    def flags(self, key: str, count: int) -> list[bool] | None:
        if not self._is_list(key):
            return None
        self._unread.discard(key)
        return list(map(bool, self._metadata.numbers(self._prefix + key, count)))

    def require_neutral(self, key: str, *neutral: int | float | str) -> None:
        self._unread.discard(key)
        self._metadata.require_neutral(self._prefix + key, *neutral)

    def ignore(self, start: str) -> None:
        self._unread = {key for key in self._unread if not key.startswith(start)}

    def refuse_unread(self) -> None:
        for key in sorted(self._unread - _REMARKS):
            self.require_neutral(key, *_NEUTRAL_VALUES.get(key, ()))

    def unsupported(self, key: str) -> ModelError:
        return self._metadata.unsupported(self._prefix + key)

    def _is_list(self, key: str) -> bool:
        return isinstance(self._metadata.values.get(self._prefix + key), list | np.ndarray)


def architecture(metadata: Metadata) -> str:
    kind = metadata.get("general.type", str, "model")
    if kind != "model" or metadata.get("general.architecture", str) == "clip":
        kinds = {"adapter": "a LoRA adapter", "imatrix": "an importance matrix"}
        found = "a vision or audio encoder" if kind in ("model", "mmproj", "clip-vision") else f"of type {kind!r:.40}"
        raise ModelError(f"{metadata.path} is {kinds.get(kind, found)}. Name the language model's own GGUF file.")
    if (name := metadata.get("general.architecture", str)) not in NAMES:
        raise ModelError(
            f"{metadata.path} has the architecture {name!r:.40}, and GGUF files run only as {', '.join(NAMES)}. "
            "Use one of those, or this model's safetensors with the PyTorch backend."
        )
    # Such a file has the usual tensors, but they expect rotated inputs.
    metadata.require_neutral("prism.hadamard.version")
    return name


def translate(metadata: Metadata, tensors: Mapping[str, StoredTensor], vocab_size: int) -> dict[str, Any]:
    settings = _Settings(metadata)
    layers = settings.size("block_count", limit=len(tensors))
    config = _gpt2(settings, layers) if settings.architecture == "gpt2" else _rotary_model(settings, layers, tensors)
    settings.refuse_unread()
    if divisors := tensors.get(ROPE_DIVISORS):
        if divisors.shape != (config.get("head_dim", 0) // 2,):
            raise damaged(divisors.path, f"{ROPE_DIVISORS} has the shape {divisors.shape}")
        config["rope_divisors"] = read_vector(divisors)
    # Gemma's tokenizer has a token for images, for which the embedding may have no row.
    if settings.architecture == "gemma3" and "token_embd.weight" in tensors:
        vocab_size = tensors["token_embd.weight"].shape[0]
    return config | {"vocab_size": vocab_size, "tie_word_embeddings": "output.weight" not in tensors}


def sampling_defaults(metadata: Metadata) -> dict[str, Any]:
    keys = {ours: f"general.sampling.{theirs}" for ours, theirs in _SAMPLING_KEYS.items()}
    defaults = {ours: metadata.get(key, float) for ours, key in keys.items() if key in metadata.values}
    if "general.sampling.top_k" in metadata.values:
        defaults["top_k"] = max(metadata.get("general.sampling.top_k", int), 0)
    # A penalty on the last 0 tokens is none.
    if metadata.get("general.sampling.penalty_last_n", int, -1) == 0:
        defaults.pop("repetition_penalty", None)
    return defaults


def format_label(metadata: Metadata, tensors: Mapping[str, StoredTensor]) -> str:
    """The quantiser's name for its mix of types, or else the type that takes the most room."""
    labels = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.type.name] += tensor.size
    return (labels.get(metadata.get("general.file_type", int, -1)) or sizes.most_common(1)[0][0]).lower()


def _gpt2(settings: _Settings, layers: int) -> dict[str, Any]:
    width, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    settings.require_neutral("attention.head_count_kv", heads)
    for key in ("attention.key_length", "attention.value_length"):
        settings.require_neutral(key, width // heads)
    settings.ignore("rope.")
    return {
        "model_type": "gpt2",
        "n_layer": layers,
        "n_head": heads,
        "n_embd": width,
        "n_inner": settings.size("feed_forward_length"),
        "n_positions": settings.size("context_length"),
        "layer_norm_epsilon": settings.get("attention.layer_norm_epsilon", float),
    }


def _rotary_model(settings: _Settings, layers: int, tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    width, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_dim, context = settings.size("attention.key_length", width // heads), settings.size("context_length")
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings.require_neutral(key, head_dim)
        settings.require_neutral(f"{key}_swa", head_dim)
    theta = settings.get("rope.freq_base", float, 10000.0)
    config = {
        "model_type": settings.architecture,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": settings.size("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "rms_norm_eps": settings.get("attention.layer_norm_rms_epsilon", float),
        "rope_theta": theta,
        "rope_scaling": _rope_scaling(settings, context),
    }
    # Qwen2 always has biases on Q, K and V, and no setting for them.
    if "blk.0.attn_q.bias" in tensors and settings.architecture != "qwen2":
        config["attention_bias"] = True
    if "blk.0.ffn_up.bias" in tensors:
        config["mlp_bias"] = True
    if settings.architecture == "gemma3":
        config |= {
            "model_type": "gemma3_text",
            "query_pre_attn_scalar": width // heads if layers == _GEMMA3_27B_LAYERS else head_dim,
            "rope_local_base_freq": settings.get("rope.freq_base_swa", float, 10000.0),
            "final_logit_softcapping": settings.get("final_logit_softcapping", float, 0.0) or None,
        }
    elif settings.get("attention.sliding_window", int, 0):
        settings.require_neutral("rope.freq_base_swa", theta)
    else:
        settings.ignore("rope.freq_base_swa")
    return config | _window(settings, layers)


def _rope_scaling(settings: _Settings, context: int) -> dict[str, Any] | None:
    kind = settings.get("rope.scaling.type", str, "linear")
    factor = settings.get("rope.scaling.factor", float, settings.get("rope.scale_linear", float, 0.0))
    if kind not in ("none", "linear", "yarn"):
        raise settings.unsupported("rope.scaling.type")
    if kind != "yarn" or factor == 0:
        settings.ignore("rope.scaling.yarn_")
    if kind == "none" or factor == 0:
        return None
    scaling: dict[str, Any] = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = (
            settings.get("rope.scaling.original_context_length", int, 0) or context
        )
        scaling["truncate"] = settings.get("rope.scaling.yarn_truncate", bool, True)
        keys = {ours: f"rope.scaling.{theirs}" for ours, theirs in _YARN_KEYS.items()}
        scaling |= {ours: settings.get(key, float) for ours, key in keys.items() if key in settings}
        # The converter puts vLLM's `attn_factor` under the same key. DeepSeek's Qwen3 sets it to cancel the default.
        if factor > 1 and math.isclose(
            scaling.get("attention_factor", 0) * (1 + math.log(factor) / 10), 1, rel_tol=1e-6
        ):
            scaling["attention_factor"] = 1.0
    return scaling


def _window(settings: _Settings, layers: int) -> dict[str, Any]:
    window = settings.get("attention.sliding_window", int, 0)
    if settings.architecture == "llama":
        # Mistral is stored as Llama, from which it differs by the window alone.
        return {"model_type": "mistral", "sliding_window": window} if window else {}
    is_gemma = settings.architecture == "gemma3"
    if (slides := settings.flags("attention.sliding_window_pattern", layers)) is None:
        period = settings.get("attention.sliding_window_pattern", int, _GEMMA3_WINDOW_PERIOD if is_gemma else 0)
        slides = [period == 0 or (layer + 1) % period != 0 for layer in range(layers)]
    config: dict[str, Any] = {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if window and flag else "full_attention" for flag in slides],
    }
    return config if is_gemma else config | {"use_sliding_window": bool(window)}
