"""Qwen3 with experts, in all of its layers or in some."""

from collections.abc import Sequence
from typing import Any, ClassVar

from forecheck import checks
from forecheck.checkpoints.gguf.layout import GgufLayout
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.models import experts
from forecheck.models.architectures.llama import GGUF_NAMES
from forecheck.models.architectures.qwen2 import Qwen
from forecheck.models.architectures.qwen3 import Qwen3
from forecheck.models.config import Config
from forecheck.models.layers import FeedForward


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    defaults: ClassVar = {
        **Qwen.defaults,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }
    gguf = GgufLayout("qwen3moe", GGUF_NAMES | experts.gguf_names())

    def sliding_layers(self, config: Config, count: int) -> list[bool]:
        return [config.flag("use_sliding_window")] * count

    def feed_forwards(self, config: Config, count: int) -> Sequence[FeedForward]:
        if not isinstance(listed := config.values.get("mlp_only_layers", []), list):
            raise checks.invalid_value("mlp_only_layers", "a list", listed)
        shape, step = experts.read_sizes(config, "moe_intermediate_size"), config.size("decoder_sparse_step", 1)
        dense, sparse = self.feed_forward(config), experts.MixtureOfExperts(*shape, config.flag("norm_topk_prob"))
        return [dense if index in listed or (index + 1) % step else sparse for index in range(count)]

    @classmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        """GGUF does not record `norm_topk_prob`, which is true in every published model."""
        sparse = {"moe_intermediate_size": keys.size("expert_feed_forward_length"), "norm_topk_prob": True}
        return super().from_gguf(keys) | experts.counts_from_gguf(keys) | sparse
