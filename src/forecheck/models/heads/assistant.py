"""Gemma 4's assistant head, which attends to the target's KV cache and drafts every token at one RoPE position."""

from typing import Any

import numpy as np

from forecheck import checks
from forecheck.checkpoints.gguf.layout import GgufLayout
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.errors import ModelError
from forecheck.models.architecture import Architecture
from forecheck.models.architectures.gemma4 import Gemma4, Gemma4Unified
from forecheck.models.config import Config
from forecheck.models.heads.head import Head
from forecheck.models.heads.recorder import HeadRecorder
from forecheck.models.layers import Attention
from forecheck.models.packing import ROW_PADDING

_PROJECTIONS = {f"nextn.{part}_projection": f"model.{part}_projection" for part in ("pre", "post")}


class _CachelessGemma4(Gemma4):
    has_cache = False


class Assistant(Head):
    kind = "assistant"
    gguf = GgufLayout("gemma4-assistant", {**Gemma4.gguf.names, **_PROJECTIONS}, skipped_prefixes=("masked_embd",))
    target_layers = ()  # The assistant needs only the last token's hidden state.

    def __init__(self, config: Config, target: Architecture) -> None:
        defaults = Gemma4Unified.defaults if "unified" in str(config.values.get("model_type")) else {}
        config = Config({**defaults, **config.values}, config.model)
        config.require(
            {"hidden_size_per_layer_input": [0], "enable_moe_block": [False], "use_double_wide_mlp": [False]}
        )
        super().__init__(config | {"hidden_size_per_layer_input": 0}, target, _CachelessGemma4)
        if not isinstance(target, Gemma4):
            self.require_same("the architecture", Gemma4.model_type, target.model_type)
        self.require_same("the hidden size", config.size("backbone_hidden_size", 1536), target.hidden_size)
        cached = {
            mixer.window: mixer for mixer, _ in target.layers[: target.num_kv_layers] if isinstance(mixer, Attention)
        }
        for own in set(self.attentions):
            if (theirs := cached.get(own.window)) is None:
                self.require_same("the sliding window", own.window, next(filter(None, cached), None))
            else:
                self.require_same("the shape of the keys", *((each.kv_heads, each.head_dim) for each in (own, theirs)))
        self.state_width, self._clusters = target.hidden_size, 0
        if config.flag("use_ordered_embeddings"):
            self._clusters = config.size("num_centroids", 2048)
            if self.outputs % self._clusters:
                raise checks.invalid_value("num_centroids", f"a divisor of {self.outputs}", self._clusters)
            key = "centroid_intermediate_top_k"
            self._top_clusters = checks.integer(key, config.values.get(key, 32), 1, self._clusters)

    @property
    def takes_shortlist(self) -> bool:
        return super().takes_shortlist and not self._clusters

    def record_cache_update(self, net: HeadRecorder) -> None:
        net.shared["state"] = net.graph.remember(net.target.hidden_states[-1])

    def record(self, net: HeadRecorder) -> int:
        graph, outer, net.has_constant_position = net.graph, self.target.hidden_size, True
        token = net.scale(graph.embed(net.target.tables[0]), self.target.embedding_scale, outer)
        inputs = graph.concat(token, graph.recall(net.shared["state"]))
        hidden = net.linear(inputs, 2 * outer, "model.pre_projection", self.width)
        hidden = self.backbone.norm.record(net, self.backbone.record_layers(net, hidden), "model.norm")
        graph.remember(net.linear(hidden, self.width, "model.post_projection", outer), net.shared["state"])
        table = "lm_head" if "lm_head.weight" in net.weights else "model.embed_tokens"
        net.weights.ignore("model.embed_tokens.weight")
        if self._clusters:
            return self._clustered_logits(net, hidden, table)
        return graph.linear_listed(hidden, net.weights.vocabulary_table(table, self.outputs, self.width))

    def _clustered_logits(self, net: HeadRecorder, hidden: int, table: str) -> int:
        """Scores only the tokens of the nearest centroids. Each cluster runs as an expert with a row per token."""
        graph, order = net.graph, net.weights.ids("model.masked_embedding.token_ordering", self.outputs)
        if order.min() < 0 or order.max() >= self.outputs:
            raise ModelError(f"In {self.name}, token_ordering lists tokens outside the vocabulary.")
        order = order.reshape(self._clusters, -1)
        places = np.pad(order, [(0, 0), (0, -order.shape[1] % ROW_PADDING)], constant_values=-1).ravel()
        centroids = net.weights.unquantised_matrix("model.masked_embedding.centroids", self._clusters, self.width)
        routing = graph.route(graph.linear(hidden, centroids), self._top_clusters, True, [1.0] * self._clusters)
        matrix = net.weights.vocabulary_table(table, self.outputs, self.width, places)
        return graph.scatter(graph.expert_linear(hidden, routing, matrix, []), places.tolist(), self.outputs, routing)

    @classmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        keys.require_neutral("nextn_predict_layers", keys.layers)
        return Gemma4.from_gguf(keys) | {"backbone_hidden_size": keys.size("embedding_length_out")}
