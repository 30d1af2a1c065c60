"""Granite with a mixture of experts in place of the MLP."""

from collections.abc import Iterable
from typing import Any, ClassVar

from forecheck.checkpoints.gguf.layout import GgufLayout
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.checkpoints.tensor_names import renamed
from forecheck.checkpoints.tensors import Tensor
from forecheck.models import experts
from forecheck.models.architectures.granite import Granite
from forecheck.models.architectures.llama import GGUF_NAMES
from forecheck.models.config import Config
from forecheck.models.layers import FeedForward

# Tensor names to rewrite: the first three are in published files, and the last two in transformers' own modules.
_NAMES = {
    "block_sparse_moe.input_linear": "mlp.experts.gate_up_proj",
    "block_sparse_moe.output_linear": "mlp.experts.down_proj",
    "block_sparse_moe.router.layer": "mlp.gate",
    "block_sparse_moe.router": "mlp.gate",
    "block_sparse_moe.experts": "mlp.experts",
}


class GraniteMoe(Granite):
    model_type = "granitemoe"
    defaults: ClassVar = {**Granite.defaults, "num_local_experts": 8, "num_experts_per_tok": 2}
    gguf = GgufLayout("granitemoe", GGUF_NAMES | experts.gguf_names(), interleaves_rope=True)

    def feed_forward(self, config: Config) -> FeedForward:
        config.require({"hidden_act": ["silu"]})
        return experts.MixtureOfExperts(*experts.read_sizes(config, "intermediate_size"))

    @classmethod
    def restate_safetensors(cls, tensors: Iterable[Tensor]) -> Iterable[Tensor]:
        return renamed(tensors, _NAMES)

    @classmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        return super().from_gguf(keys) | experts.counts_from_gguf(keys)
