"""Granite 4: Mamba-2 in most layers or in none, and an MLP with or without routed experts beside it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from forecheck.checkpoints.gguf.layout import GgufLayout
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.checkpoints.tensors import Tensor
from forecheck.models import experts, mamba
from forecheck.models.architectures.granite import Granite, rename_shared_mlp
from forecheck.models.architectures.granite_moe import GraniteMoe
from forecheck.models.architectures.llama import FULL, LINEAR
from forecheck.models.config import Config
from forecheck.models.layers import FeedForward, GatedMlp, Mixer

_GGUF_NAMES = {**GraniteMoe.gguf.names, **experts.shared_gguf_names("mlp.shared_experts"), **mamba.gguf_names("mamba")}


class GraniteHybrid(Granite):
    model_type = "granitemoehybrid"
    defaults: ClassVar = {
        **GraniteMoe.defaults,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
    }
    # llama.cpp's converter calls a model without Mamba "granite". The alias is for such a model's adapters.
    gguf = GgufLayout("granitehybrid", _GGUF_NAMES, interleaves_rope=True, aliases=("granite",))

    def mixers(self, config: Config, count: int) -> Sequence[Mixer]:
        config.require({"normalization_function": ["rmsnorm"], "position_embedding_type": ["rope", "nope"]})
        attention = self.attention(config, is_sliding=False)
        if config.values.get("position_embedding_type") != "rope":
            attention = replace(attention, rope=None)
        kinds = config.by_layer("layer_types", count, [FULL, "attention", LINEAR, "mamba"]) or [LINEAR] * count
        is_mamba = [kind in (LINEAR, "mamba") for kind in kinds]
        if config.values.get("mamba_d_head", "auto") == "auto":
            config |= {"mamba_d_head": config.size("mamba_expand") * self.hidden_size // config.size("mamba_n_heads")}
        recurrent = mamba.parse_mamba(config, self.norm.epsilon) if any(is_mamba) else attention
        return [recurrent if flag else attention for flag in is_mamba]

    def feed_forward(self, config: Config) -> FeedForward:
        config.require({"hidden_act": ["silu"]})
        shared = GatedMlp(config.size("shared_intermediate_size"))
        if not config.values.get("num_local_experts"):
            return shared
        return experts.MixtureOfExperts(*experts.read_sizes(config, "intermediate_size"), shared_experts=shared)

    @classmethod
    def restate_safetensors(cls, tensors: Iterable[Tensor]) -> Iterable[Tensor]:
        tensors = list(GraniteMoe.restate_safetensors(tensors))
        return rename_shared_mlp(tensors, any(".mlp.experts." in tensor.name for tensor in tensors))

    @classmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        """In GGUF, a layer with zero KV heads is Mamba-2, and `rope.scaling.finetuned` says whether there is RoPE."""
        has_rope = keys.get("rope.scaling.finetuned", bool, True)
        keys.override("rope.scaling.finetuned", True)
        config = mamba.from_gguf(keys) | {
            "layer_types": [FULL if heads else LINEAR for heads in keys.by_layer("attention.head_count_kv")],
            "position_embedding_type": "rope" if has_rope else "nope",
            "num_local_experts": keys.get("expert_count", int, 0),
            "num_experts_per_tok": keys.get("expert_used_count", int, 0),
        }
        shared = "expert_shared_feed_forward_length" if config["num_local_experts"] else "feed_forward_length"
        return config | {"shared_intermediate_size": keys.size(shared)} | super().from_gguf(keys)
