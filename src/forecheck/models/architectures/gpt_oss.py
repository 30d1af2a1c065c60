"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a sliding window in every other layer."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from forecheck.checkpoints.gguf.layout import GgufLayout
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.checkpoints.gpt_oss_experts import split_experts
from forecheck.checkpoints.tensor_names import renamed
from forecheck.checkpoints.tensors import Tensor
from forecheck.models import experts
from forecheck.models.architectures.llama import GGUF_NAMES, Llama, layer_types
from forecheck.models.config import Config
from forecheck.models.layers import Attention, FeedForward
from forecheck.models.recorder import Recorder

_GGUF_NAMES = {
    **GGUF_NAMES,
    **experts.gguf_names(),
    "blk.N.post_attention_norm": "model.layers.N.post_attention_layernorm",
    "blk.N.attn_sinks:.weight": "model.layers.N.self_attn.sinks",
    # Ollama's names.
    "blk.N.attn_sinks:": "model.layers.N.self_attn.sinks",
    "blk.N.attn_out": "model.layers.N.self_attn.o_proj",
}
_ORIGINAL_CONTEXT = 4096
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": _ORIGINAL_CONTEXT}


@dataclass(frozen=True, eq=False, kw_only=True)
class _ClampedExperts(experts.MixtureOfExperts):
    alpha: float
    limit: float

    def activate(self, net: Recorder, gate: int, up: int) -> int:
        return net.graph.clamped_gate(gate, up, self.alpha, self.limit)


class GptOss(Llama):
    model_type = "gpt_oss"
    defaults: ClassVar = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }
    implements = ("quantization_config",)
    gguf = GgufLayout("gpt-oss", _GGUF_NAMES, aliases=("gptoss",), pre_tokenizer="gpt-4o")
    siblings: ClassVar = {}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if "quantization_config" in config:
            config.section("quantization_config").require({"quant_method": ["mxfp4"]})
            self.mxfp4_parameters = self.expert_parameters(lambda part: part.num_experts)

    def sliding_layers(self, config: Config, count: int) -> list[bool]:
        return [index % 2 == 0 for index in range(count)]

    def attention(self, config: Config, is_sliding: bool) -> Attention:
        return replace(super().attention(config, is_sliding), has_sinks=True)

    def feed_forward(self, config: Config) -> FeedForward:
        alpha, limit = config.positive("swiglu_alpha", 1.702), config.positive("swiglu_limit", 7)
        return _ClampedExperts(*experts.read_sizes(config, "intermediate_size"), bias=True, alpha=alpha, limit=limit)

    @classmethod
    def restate_safetensors(cls, tensors: Iterable[Tensor]) -> Iterable[Tensor]:
        return split_experts(renamed(tensors, {"mlp.router": "mlp.gate"}))

    @classmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        # Ollama's files give the experts' size as the MLP's, and YaRN's factor without its name.
        if "expert_feed_forward_length" in keys:
            keys.override("feed_forward_length", keys.size("expert_feed_forward_length"))
        keys.override("rope.scaling.type", keys.get("rope.scaling.type", str, "yarn"))
        trained = keys.get("rope.scaling.original_context_length", int, 0)
        keys.override("rope.scaling.original_context_length", trained or _ORIGINAL_CONTEXT)
        # gpt-oss does not truncate YaRN's range, but the earliest GGUF files lack the key.
        keys.override("rope.scaling.yarn_truncate", keys.get("rope.scaling.yarn_truncate", bool, False))
        return super().from_gguf(keys) | experts.counts_from_gguf(keys) | {"rope_parameters": None}

    @classmethod
    def windows_from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        return layer_types(keys, keys.window_with_same_rope(), 2)
