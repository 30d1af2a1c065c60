"""Qwen4-Exp's MTP head, whose input is a token and all the previous token's residual streams."""

import functools
from typing import Any

from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.models.architecture import Architecture
from forecheck.models.architectures.qwen3_5 import QueryGatedAttention, Qwen35, Qwen35Moe
from forecheck.models.architectures.qwen4_exp import LAST_STREAMS, Qwen4Exp, connection_names
from forecheck.models.config import Config
from forecheck.models.heads.mtp import GGUF_NAMES, Mtp
from forecheck.models.heads.recorder import HeadRecorder

_INDEXER_PARTS = ("index_qk_proj", "q_proj", "k_proj", "q_layernorm", "k_layernorm")


class _WithoutIndexer(Qwen4Exp):
    """The head attends to every token. Its guesses are the original's until the text outgrows the indexer's budget."""

    def gated_attention(self, config: Config) -> QueryGatedAttention:
        return Qwen35Moe.gated_attention(self, config)


class Qwen4ExpMtp(Mtp):
    backbone: Qwen4Exp
    gguf = Qwen4Exp.gguf._replace(
        names={
            **Qwen4Exp.gguf.names,
            **GGUF_NAMES,
            **connection_names("blk.N.nextn.hc_head", "model.hyper_connection_mixer"),
        }
    )

    def __init__(self, config: Config, target: Architecture) -> None:
        super().__init__(config | {"ple_layer_ids": None}, target)
        assert isinstance(target, Qwen4Exp)
        self.require_same("the number of residual streams", self.backbone.streams.count, target.streams.count)
        self.state_width = target.streams.count * self.width

    @staticmethod
    def backbone_for(config: Config) -> type[Qwen35]:
        return _WithoutIndexer

    def record_cache_update(self, net: HeadRecorder) -> None:
        net.load_or_share_tables(self.outputs, None)
        net.weights.ignore(*(f"model.layers.0.self_attn.indexer.{part}.weight" for part in _INDEXER_PARTS))
        net.shared["state"] = net.graph.remember(net.shared[LAST_STREAMS])
        x, _ = self.backbone.streams.read(net, self._input(net), "model.layers.0.attn_hyper_connection")
        net.store(self.attentions[0], x, 0, "after_first")

    def record(self, net: HeadRecorder) -> int:
        hidden = self.backbone.record_layers(net, self._input(net))
        net.graph.remember(hidden, net.shared["state"])
        return self.logits(net, self.backbone.record_final_norm(net, hidden))

    def _input(self, net: HeadRecorder) -> int:
        """Each stream is projected together with the token, by the same weights."""
        graph, streams, width = net.graph, self.backbone.streams, self.width
        token = self.backbone.norm.record(net, graph.embed(net.tables[0]), "model.pre_fc_norm_embedding")
        states = streams.split(
            net, streams.normalise(net, graph.recall(net.shared["state"]), "model.pre_fc_norm_hidden")
        )
        if "model.fc.weight" in net.weights:  # GGUF has the two matrices side by side.
            ((both, _),) = net.weights.fused_matrices({"model.fc": width}, 2 * width)
            projected = [graph.linear(graph.concat(token, state), both) for state in states]
        else:
            ((of_state, _),) = net.weights.fused_matrices({"model.fc_hidden": width}, width)
            token = net.linear(token, width, "model.fc_embedding", width)
            projected = [graph.add(graph.linear(state, of_state), token) for state in states]
        return functools.reduce(graph.concat, projected)

    @classmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        return Qwen4Exp.from_gguf(keys) | {"mtp_num_hidden_layers": keys.size("nextn_predict_layers")}
