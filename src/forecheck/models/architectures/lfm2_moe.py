"""LFM2 with experts in all but its first layers. A sigmoid scores them, and a bias for each balances their load."""

from collections.abc import Sequence
from typing import Any, ClassVar

from forecheck import checks
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.models import experts
from forecheck.models.architectures.lfm2 import Lfm2
from forecheck.models.config import Config
from forecheck.models.layers import FeedForward, GatedMlp

_GGUF_NAMES = {**Lfm2.gguf.names, **experts.gguf_names(), "blk.N.exp_probs_b:.bias": "model.layers.N.mlp.expert_bias"}


class Lfm2Moe(Lfm2):
    model_type = "lfm2_moe"
    defaults: ClassVar = {**Lfm2.defaults, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792}
    gguf = Lfm2.gguf._replace(architecture="lfm2moe", names=_GGUF_NAMES)

    def feed_forwards(self, config: Config, count: int) -> Sequence[FeedForward]:
        first_sparse = checks.integer("num_dense_layers", config.values.get("num_dense_layers", 2), 0)
        dense = GatedMlp(config.size("intermediate_size"))
        sparse = experts.SigmoidExperts(
            *experts.read_sizes(config, "moe_intermediate_size"),
            norm_topk_prob=config.flag("norm_topk_prob", True),
            bias_name="expert_bias" if config.flag("use_expert_bias", True) else None,
            epsilon=1e-6,
            scale=config.positive("routed_scaling_factor", 1),
        )
        return [dense if index < first_sparse else sparse for index in range(count)]

    @classmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        keys.require_neutral("expert_gating_func", experts.GGUF_SIGMOID)
        sparse = {
            "moe_intermediate_size": keys.size("expert_feed_forward_length"),
            "num_dense_layers": keys.get("leading_dense_block_count", int, 0),
            "norm_topk_prob": keys.get("expert_weights_norm", bool, True),
            "use_expert_bias": keys.has_tensor_ending("exp_probs_b.bias"),
            "routed_scaling_factor": keys.get("expert_weights_scale", float, 0.0) or 1,
        }
        return super().from_gguf(keys) | experts.counts_from_gguf(keys) | sparse
