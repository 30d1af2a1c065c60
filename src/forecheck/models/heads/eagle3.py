"""EAGLE-3: one layer whose input is a token and the previous hidden state, fused from several target layers."""

from typing import Any

from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.models.architecture import Architecture
from forecheck.models.architectures.gemma4 import Gemma4
from forecheck.models.architectures.llama import Llama
from forecheck.models.architectures.mistral import Mistral
from forecheck.models.architectures.qwen3 import Qwen3
from forecheck.models.config import Config
from forecheck.models.heads.head import Head
from forecheck.models.heads.recorder import HeadRecorder

_LAYER = "model.layers.0"
_GGUF_NAMES = {
    "fc": "model.fc",
    "enc.output_norm": "model.input_norm",
    "blk.N.attn_norm_2": "model.layers.N.hidden_norm",
    "d2t:": "d2t",
}
_BACKBONES = {"llama": Llama, "mistral": Mistral, "qwen3": Qwen3, "gemma4_text": Gemma4, "gemma4_unified_text": Gemma4}
_FIXED_SETTINGS: dict[str, list[Any]] = {
    "model_type": list(_BACKBONES),
    "num_hidden_layers": [1],
    "use_aux_hidden_state": [True],
    "fc_norm": [False],
    "norm_output": [False],
    "parallel_drafting": [False],
}
_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"


class Eagle3(Head):
    kind = "EAGLE-3"
    may_copy_tables = True
    gguf = Llama.gguf._replace(architecture="eagle3", names={**Llama.gguf.names, **_GGUF_NAMES})

    def __init__(self, config: Config, target: Architecture) -> None:
        config.require(_FIXED_SETTINGS)
        super().__init__(config, target, _BACKBONES[config.values.get("model_type", "llama")])
        self.require_same("the hidden size", config.size("target_hidden_size", self.width), target.hidden_size)
        count, nested = len(target.layers), config.section("eagle_config").values.get(_LAYERS_KEY)
        if "target_layer_ids" in config:
            self.target_layers = self.read_target_layers(config, "target_layer_ids", 1)
        else:
            # SpecForge numbers layers' outputs, and others their inputs. As in SGLang, a first id of 1 means SpecForge.
            counts_outputs = isinstance(nested, list) and nested[:1] == [1]
            listed = config.values.get(_LAYERS_KEY) or [2, count // 2, max(count - 3, 0)]
            self.target_layers = self.read_target_layers(config | {_LAYERS_KEY: listed}, _LAYERS_KEY, counts_outputs)
        self.state_width = self.width
        self._norm_before_residual = config.flag("norm_before_residual")
        self._norm_before_fc = config.flag("norm_before_fc")
        self._soft_cap = config.positive("final_logit_softcapping") if "final_logit_softcapping" in config else 0

    def record_cache_update(self, net: HeadRecorder) -> None:
        net.load_or_share_tables(self.outputs, self.output_order(net))
        features = net.concat_target_states(self.target_layers)
        width = net.graph.width(features)
        if self._norm_before_fc:
            features = self.backbone.norm.record(net, features, "model.input_norm", width)
        net.shared["state"] = net.graph.remember(net.linear(features, width, "model.fc", self.width))
        net.store(self.attentions[0], self._inputs(net)[1], 0, "after_first")

    def record(self, net: HeadRecorder) -> int:
        hidden = self.backbone.record_layer(net, *self._inputs(net), _LAYER, 0)
        net.graph.remember(hidden, net.shared["state"])
        logits = self.logits(net, self.backbone.norm.record(net, hidden, "model.norm"))
        return self.to_target_vocabulary(net, net.graph.soft_cap(logits, self._soft_cap) if self._soft_cap else logits)

    def _inputs(self, net: HeadRecorder) -> tuple[int, int]:
        """The residual [rows, width], and attention's input [rows, 2 * width]."""
        norm, state = self.backbone.norm.record, net.graph.recall(net.shared["state"])
        embedded = net.scale(net.graph.embed(net.tables[0]), self.backbone.embedding_scale)
        token, normed = norm(net, embedded, f"{_LAYER}.input_layernorm"), norm(net, state, f"{_LAYER}.hidden_norm")
        return normed if self._norm_before_residual else state, net.graph.concat(token, normed)

    @classmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        return Llama.from_gguf(keys) | {
            _LAYERS_KEY: keys.numbers("target_layers"),
            "target_hidden_size": keys.size("target_hidden_size"),
            "norm_before_residual": keys.get("norm_before_residual", bool, False),
            "norm_before_fc": keys.get("norm_before_fc", bool, False),
        }
