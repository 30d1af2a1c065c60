"""Phi-3 and Phi-4: Llama with fused projections, and with LongRoPE, which may turn only a part of each head."""

from typing import Any, ClassVar

from forecheck.checkpoints.gguf.layout import GgufLayout
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.models.architectures.llama import GGUF_NAMES, Llama
from forecheck.models.config import Config
from forecheck.models.rope import Rope, parse_partial_rope

_ORIGINAL_CONTEXT = "original_max_position_embeddings"


class Phi3(Llama):
    model_type = "phi3"
    defaults: ClassVar = {"max_position_embeddings": 4096, _ORIGINAL_CONTEXT: 4096, "rms_norm_eps": 1e-5}
    implements = ("partial_rotary_factor",)
    gguf = GgufLayout("phi3", GGUF_NAMES | {"blk.N.ffn_up": "model.layers.N.mlp.gate_up_proj"})
    siblings: ClassVar = {}

    def sliding_layers(self, config: Config, count: int) -> list[bool]:
        """Many sizes state a window that is as long as the context, or longer."""
        return [config.size("sliding_window") < self.context] * count

    def rope_settings(self, config: Config, is_sliding: bool) -> dict[str, Any]:
        """As in transformers, the original context is the config's own, and LongRoPE has two earlier names."""
        settings = super().rope_settings(config, is_sliding) | {_ORIGINAL_CONTEXT: config.size(_ORIGINAL_CONTEXT)}
        is_renamed = settings.get("rope_type", settings.get("type")) in ("su", "yarn")
        return settings | {"rope_type": "longrope"} if is_renamed else settings

    def rope(self, settings: Config, head_dim: int) -> Rope:
        return parse_partial_rope(settings, head_dim, self.context)

    @classmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        head_dim = keys.size("attention.key_length", keys.size("embedding_length") // keys.size("attention.head_count"))
        pairs, share = keys.size("rope.dimension_count") // 2, keys.partial_rotary_factor(head_dim)
        keys.require_neutral("rope.scaling.type", "none")
        config = super().from_gguf(keys) | {"partial_rotary_factor": share}
        if "rope_factors_long.weight" in keys.tensors:
            config[_ORIGINAL_CONTEXT] = keys.size("rope.scaling.original_context_length")
            config["rope_scaling"] = {
                "rope_type": "longrope",
                "attention_factor": keys.get("rope.scaling.attn_factor", float, 1.0),
                "long_factor": keys.tensor_values("rope_factors_long.weight", pairs),
                "short_factor": keys.tensor_values("rope_factors_short.weight", pairs),
            }
        return config

    @classmethod
    def windows_from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        return {"sliding_window": keys.window_with_same_rope() or None}
