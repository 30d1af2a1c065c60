"""What transformers makes of a model's config, before any weights are fetched."""

import copy
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from forecheck.backends.torch.cache import AttentionSpan
from forecheck.backends.torch.devices import is_out_of_memory
from forecheck.errors import ModelError
from forecheck.models.checkpoint import Checkpoint

# The kinds of layer that cache a key and a value for each token, or nothing.
_ROLLBACK_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "dummy"}
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_DEFAULT_CONTEXT = 2048
_MAX_LAYERS = 1024
# With these keys a config could make transformers fetch a kernel's code, read a pickle, or return another type.
_IGNORED_KEYS = ("auto_map", "transformers_weights", "_implementation", "_implementation_internal", "return_dict")

_patch_lock = threading.RLock()  # One thread must not undo a patch while another is still loading.


class TorchModelSpec:
    """The `ModelShape` of a model on this backend. `context` is the length that the user asked for, if any."""

    def __init__(self, checkpoint: Checkpoint, context: int | None) -> None:
        self.name = checkpoint.name
        with guard_transformers(self.name):
            self.config = _read_config(checkpoint)
            text_config = self.config.get_text_config(decoder=True)
            self.model_type: str = text_config.model_type
            self.vocab_size = int(text_config.vocab_size)
            self.context = _resolve_context(text_config, context)
            spans = layer_spans(self.config)
            if any(span.kind not in _ROLLBACK_LAYER_TYPES for span in spans):
                raise self.rollback_error()
            self.kv_values_per_token = 2 * len(spans) * _key_width(text_config)
            with torch.device("meta"):
                meta_model = AutoModelForCausalLM.from_config(copy.deepcopy(self.config), trust_remote_code=False)  # type: ignore[no-untyped-call]
            self.model_class: Any = type(meta_model)
            self.parameters: int = meta_model.num_parameters()
            self.active_parameters = _active_parameters(text_config, meta_model)

    def rollback_error(self) -> ModelError:
        return ModelError(
            f"{self.name} ({self.model_type!r}) cannot roll back a wrong guess, since its state is not just a key "
            "and a value for each token. Use a model with plain causal attention in every layer."
        )


def layer_spans(config: PreTrainedConfig) -> list[AttentionSpan]:
    kinds, settings = get_layer_types_and_kwargs(config.get_text_config(decoder=True))
    spans = [AttentionSpan(kind, layer.get("sliding_window")) for kind, layer in zip(kinds, settings, strict=True)]
    return [spans[0] if span.kind == "dummy" else span for span in spans]


def configured_context(config: PreTrainedConfig) -> int | None:
    return next((int(size) for key in _CONTEXT_KEYS if (size := getattr(config, key, None)) and size > 0), None)


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Keeps transformers from downloading a kernel and running its code, as it does on importing GPT-Neo's module.

    Its switch `USE_HUB_KERNELS` does not stop that, so it is told that the `kernels` package is missing.
    """
    with (
        _patch_lock,
        mock.patch("transformers.integrations.hub_kernels.is_kernels_available", return_value=False),
        mock.patch("transformers.utils.import_utils.is_kernels_available", return_value=False),
    ):
        yield


@contextmanager
def guard_transformers(name: str) -> Iterator[None]:
    """Silences transformers' logging and progress bars, keeps it off the Hub, and turns errors into `ModelError`."""
    try:
        with without_hub_kernels(), _silenced():
            yield
    except ModelError:
        raise
    except Exception as cause:  # transformers raises many types.
        if is_out_of_memory(cause):
            raise ModelError(f"{name} does not fit in memory. Use 16-bit weights or a smaller model.") from None
        reason = " ".join(str(cause).split())[:200].rstrip(".") or type(cause).__name__
        raise ModelError(f"transformers cannot load {name} ({reason}). Check its config.json and weights.") from cause


@contextmanager
def _silenced() -> Iterator[None]:
    hf_logging: Any = transformers.logging
    verbosity, had_bars = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity(logging.CRITICAL)
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        hf_logging.set_verbosity(verbosity)
        if had_bars:
            hf_logging.enable_progress_bar()


def _read_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    raw, name = _sanitised(dict(checkpoint.raw_config)), checkpoint.name
    kind = raw.get("model_type")
    known = transformers.CONFIG_MAPPING
    if not isinstance(kind, str) or kind not in known or known[kind] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(
            f"{name} has the architecture {kind!r:.60}, which is no causal model in transformers "
            f"{transformers.__version__}. A repository's own code is never run: upgrade, or use another model."
        )
    if any(isinstance(part, dict) and part.get("quantization_config") for part in [raw, *raw.values()]):
        raise ModelError(f"{name} has a quantization_config, which is not supported. Use float weights or a GGUF file.")
    if isinstance(layers := raw.get("num_hidden_layers", raw.get("n_layer")), int) and layers > _MAX_LAYERS:
        raise ModelError(f"The config.json of {name} is corrupt: it asks for {layers} layers.")
    config: PreTrainedConfig = known[kind].from_dict(raw)
    if config.is_encoder_decoder:
        raise ModelError(f"{name} is an encoder with a decoder. Use a causal model.")
    return config


def _sanitised(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_sanitised, value))
    if not isinstance(value, dict):
        return value
    if "__float__" in value:  # How transformers writes an infinity.
        return float(value["__float__"])
    return {key: _sanitised(inner) for key, inner in value.items() if not key.endswith(_IGNORED_KEYS)}


def _resolve_context(config: PreTrainedConfig, asked: int | None) -> int:
    """The longest context over which RoPE's frequencies stay the same, since a change would invalidate cached keys.

    Dynamic RoPE changes only past the model's own context. LongRoPE changes on the way, so the context ends there,
    unless more is asked for: then the config is edited to use the long factors from the start.
    """
    context = configured_context(config) or max(asked or 0, _DEFAULT_CONTEXT)
    settings = getattr(config, "rope_parameters", None) or {}
    for rope in [settings, *settings.values()]:  # The settings may be given for each kind of layer.
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            if (asked or 0) <= (short := rope["original_max_position_embeddings"]):
                context = min(context, short)
            else:
                rope |= {key.replace("long_", "short_"): rope[key] for key in rope if key.startswith("long_")}
    return context


def _active_parameters(config: PreTrainedConfig, model: PreTrainedModel) -> int:
    """The parameters that one row reads. transformers stacks a layer's experts as [experts, outputs, inputs]."""
    stacks = [weights for name, weights in model.named_parameters() if weights.ndim == 3 and "conv" not in name]
    chosen, parameters = getattr(config, "num_experts_per_tok", None), model.num_parameters()
    if not stacks or not isinstance(chosen, int) or not 0 < chosen < (total := len(stacks[0])):
        return parameters
    routed = sum(weights.numel() for weights in stacks)
    return parameters - routed + routed * chosen // total


def _key_width(config: PreTrainedConfig) -> int:
    """The values in one layer's key for one token. This is an estimate: models differ in what they cache."""
    layer = config.per_layer_config[0]
    heads = getattr(layer, "num_attention_heads", 1)
    head_width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return int((getattr(layer, "num_key_value_heads", None) or heads) * head_width)
