"""Qwen3-Next: Qwen3.5 with experts, but with the delta net's projections fused and ordered by key head."""

from dataclasses import replace
from typing import ClassVar

from forecheck.models.architectures.qwen3 import Qwen3
from forecheck.models.architectures.qwen3_5 import Qwen35Moe, gguf_layout
from forecheck.models.config import Config
from forecheck.models.delta_net import DeltaNet
from forecheck.models.experts import MixtureOfExperts


class Qwen3Next(Qwen35Moe):
    model_type = "qwen3_next"
    defaults: ClassVar = {
        **Qwen35Moe.defaults,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }
    ships_with_mtp = tiles_gguf_value_heads = False
    gguf = gguf_layout("qwen3next", "ssm_in", "ssm_ba")
    siblings: ClassVar = Qwen3.siblings

    def delta_net(self, config: Config) -> DeltaNet:
        return replace(super().delta_net(config), is_grouped=True)

    def feed_forward(self, config: Config) -> MixtureOfExperts:
        config.require({"mlp_only_layers": [[]], "decoder_sparse_step": [1]})
        return replace(super().feed_forward(config), norm_topk_prob=config.flag("norm_topk_prob", True))
