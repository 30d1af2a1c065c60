"""Mixtral: Mistral with experts in place of the MLP. GGUF stores it under the architecture "llama", too."""

from collections.abc import Iterable
from typing import Any, ClassVar

from forecheck.checkpoints.gguf.metadata import Metadata
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.checkpoints.tensor_names import NUMBERED_MLP_NAMES, renamed
from forecheck.checkpoints.tensors import Tensor
from forecheck.models import experts
from forecheck.models.architectures.llama import GGUF_NAMES
from forecheck.models.architectures.mistral import Mistral
from forecheck.models.config import Config
from forecheck.models.layers import FeedForward

# The first GGUF files have a tensor for each of the eight experts, where later ones stack them.
_UNSTACKED_NAMES = {
    f"blk.N.ffn_{part}.{expert}": f"model.layers.N.mlp.experts.{expert}.{part}_proj"
    for part in ("gate", "up", "down")
    for expert in range(8)
}


class Mixtral(Mistral):
    model_type = "mixtral"
    defaults: ClassVar = {
        **Mistral.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    gguf = Mistral.gguf._replace(names=GGUF_NAMES | experts.gguf_names() | _UNSTACKED_NAMES)

    def feed_forward(self, config: Config) -> FeedForward:
        config.require({"hidden_act": ["silu"]})
        return experts.MixtureOfExperts(*experts.read_sizes(config, "intermediate_size"))

    @classmethod
    def restate_safetensors(cls, tensors: Iterable[Tensor]) -> Iterable[Tensor]:
        return renamed(tensors, {"block_sparse_moe": "mlp", **NUMBERED_MLP_NAMES})

    @classmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        return super().from_gguf(keys) | experts.counts_from_gguf(keys) | {"model_type": cls.model_type}


def has_experts(metadata: Metadata) -> bool:
    """Whether a GGUF file of the architecture "llama" is Mixtral's."""
    return isinstance(count := metadata.values.get("llama.expert_count"), int) and count > 0
