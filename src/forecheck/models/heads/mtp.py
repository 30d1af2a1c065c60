"""Qwen3.5's multi-token prediction (MTP) head: one layer whose input is a token and the previous hidden state."""

from typing import Any

from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.models.architecture import Architecture
from forecheck.models.architectures.llama import FULL
from forecheck.models.architectures.qwen3_5 import Qwen35, Qwen35Moe
from forecheck.models.config import Config
from forecheck.models.heads.head import Head
from forecheck.models.heads.recorder import HeadRecorder

GGUF_NAMES = {
    "blk.N.nextn.eh_proj": "model.fc",
    "blk.N.nextn.enorm": "model.pre_fc_norm_embedding",
    "blk.N.nextn.hnorm": "model.pre_fc_norm_hidden",
    "blk.N.nextn.shared_head_norm": "model.norm",
    "blk.N.nextn.embed_tokens": "model.embed_tokens",
    "blk.N.nextn.shared_head_head": "lm_head",
}


class Mtp(Head):
    kind = "MTP"
    gguf = Qwen35.gguf._replace(names={**Qwen35.gguf.names, **GGUF_NAMES})

    def __init__(self, config: Config, target: Architecture) -> None:
        config.require({"mtp_num_hidden_layers": [0, 1]})
        backbone = self.backbone_for(config)
        super().__init__(config | {"num_hidden_layers": 1, "layer_types": [FULL]}, target, backbone)
        self.require_same("the architecture", backbone.model_type, target.model_type)
        self.require_same("the hidden size", self.width, target.hidden_size)
        self.require_same("the number of layers", config.size("num_hidden_layers"), len(target.layers))
        self.target_layers, self.state_width = [len(target.layers) + 1], self.width

    @staticmethod
    def backbone_for(config: Config) -> type[Qwen35]:
        return Qwen35Moe if "moe" in str(config.values.get("model_type")) else Qwen35

    def record_cache_update(self, net: HeadRecorder) -> None:
        net.load_or_share_tables(self.outputs, None)
        net.shared["state"] = net.graph.remember(net.concat_target_states(self.target_layers))
        normed = self.backbone.norm.record(net, self._input(net), "model.layers.0.input_layernorm")
        net.store(self.attentions[0], normed, 0, "after_first")

    def record(self, net: HeadRecorder) -> int:
        hidden = self.backbone.norm.record(net, self.backbone.record_layers(net, self._input(net)), "model.norm")
        net.graph.remember(hidden, net.shared["state"])
        return self.logits(net, hidden)

    def _input(self, net: HeadRecorder) -> int:
        norm, graph = self.backbone.norm.record, net.graph
        token = norm(net, graph.embed(net.tables[0]), "model.pre_fc_norm_embedding")
        state = norm(net, graph.recall(net.shared["state"]), "model.pre_fc_norm_hidden")
        return net.linear(graph.concat(token, state), 2 * self.width, "model.fc", self.width)

    @classmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        blocks = {"mtp_num_hidden_layers": keys.size("nextn_predict_layers")}
        return (Qwen35Moe if "expert_feed_forward_length" in keys else Qwen35).from_gguf(keys) | blocks
