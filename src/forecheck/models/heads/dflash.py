"""DFlash and DSpark: one pass over the last token and some mask tokens drafts a whole block.

Several of the target's layers are projected straight into each layer's keys and values. DSpark adds a low-rank bias
from the previous token. Its predicted acceptance goes unused, since a tree needs a probability for each branch.
"""

from collections.abc import Mapping
from typing import Any

from forecheck import checks
from forecheck.checkpoints.gguf.layout import GgufLayout
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.models.architecture import Architecture
from forecheck.models.architectures.gemma4 import Gemma4
from forecheck.models.architectures.llama import FULL, SLIDING
from forecheck.models.architectures.qwen3 import Qwen3
from forecheck.models.config import Config
from forecheck.models.heads.head import Head
from forecheck.models.heads.recorder import HeadRecorder

_MARKOV_PREFIX = "model.markov_head.markov_w"
_GGUF_NAMES = {
    "fc": "model.fc",
    "enc.output_norm": "model.hidden_norm",
    "markov_w1": f"{_MARKOV_PREFIX}1",
    "markov_w2": f"{_MARKOV_PREFIX}2",
    "conf_proj": "model.confidence_head.proj",
    "d2t:": "d2t",
}
# Settings of later DFlash variants, with the only values that are implemented.
_FIXED_SETTINGS: dict[str, list[Any]] = {
    "markov_head_type": ["vanilla"],
    "projector_type": ["dspark"],
    "attention_mode": ["gqa"],
    "rope_is_neox_style": [True],
    "attention_sink_bias": [False],
    "attention_value_scale": [1],
    "conv_kernel_size": [],
    "selector_rank": [],
}
_MAX_BLOCK_SIZE = 64


class DFlash(Head):
    may_copy_tables = True
    gguf = GgufLayout("dflash", {**Qwen3.gguf.names, **_GGUF_NAMES})

    def __init__(self, config: Config, target: Architecture) -> None:
        config.require(_FIXED_SETTINGS)
        if config.flag("use_swa"):
            windows = [SLIDING] * config.size("num_hidden_layers")
            config |= {"layer_types": windows, "sliding_window": config.values.get("swa_window_size")}
        backbone = Gemma4 if _is_gemma(config.values) else Qwen3
        super().__init__(config | {"is_causal": None, "final_logit_softcapping": None}, target, backbone)
        self.require_same("the hidden size", config.size("target_hidden_size", self.width), target.hidden_size)
        # The `speculators` package numbers a hidden state by the layer that it enters, and others by the one it leaves.
        counts_inputs = "aux_hidden_state_layer_ids" in config
        key = "aux_hidden_state_layer_ids" if counts_inputs else "target_layer_ids"
        self.target_layers = self.read_target_layers(config, key, not counts_inputs)
        self._bias_rank = checks.integer("markov_rank", config.values.get("markov_rank", 0), 0, 1 << 16)
        self.kind, self.has_bias = "DSpark" if self._bias_rank else "DFlash", self._bias_rank > 0
        size = checks.integer("block_size", config.values.get("block_size", 16), 2, _MAX_BLOCK_SIZE)
        self._mask_token = checks.integer("mask_token_id", config.values.get("mask_token_id"), 0, target.vocab_size - 1)
        # Either each row predicts the next token, or each mask token predicts the token at its own position.
        names = f"{config.values.get('architectures')} {config.values.get('projector_type')}"
        predicts_next = "dspark" in names.lower() and not counts_inputs
        self.block_inputs = [None, *[self._mask_token] * (size - 1)]
        self.num_draft_tokens = size - 1 + config.flag("sample_from_anchor", predicts_next)
        # Unless the config says, a sliding layer is causal and a full one is not.
        causal = [config.flag(key) for key in ("is_causal", "causal") if key in config]
        slides_causally = not config.flag("sliding_window_non_causal")
        self._causal = [causal[0] if causal else slides_causally and bool(own.window) for own in self.attentions]
        self._input_scale = config.positive("input_embedding_scale", target.embedding_scale)
        self._output_scale = config.positive("output_multiplier", 1)
        key = "final_logit_softcapping"
        self._soft_cap = config.positive(key) if config.values.get(key) else 0

    @property
    def own_vocabulary_parameters(self) -> int:
        return super().own_vocabulary_parameters + self._bias_rank * (self.outputs + self.target.vocab_size)

    def record_cache_update(self, net: HeadRecorder) -> None:
        features = net.concat_target_states(self.target_layers)
        projected = net.linear(features, net.graph.width(features), "model.fc", self.width)
        normed = self.backbone.norm.record(net, projected, "model.hidden_norm")
        for layer, (attention, is_causal) in enumerate(zip(self.attentions, self._causal, strict=True)):
            net.store(attention, normed, layer, "history" if is_causal else "block")

    def record(self, net: HeadRecorder) -> int:
        graph, weights = net.graph, net.weights
        for unused in ("model.confidence_head.proj", "model.confidence_proj"):
            weights.ignore(f"{unused}.weight", f"{unused}.bias")
        net.load_or_share_tables(self.outputs, order := self.output_order(net), [self._mask_token])
        hidden = self.backbone.record_layers(net, net.scale(graph.embed(net.tables[0]), self._input_scale))
        logits = self.logits(net, net.scale(self.backbone.norm.record(net, hidden, "model.norm"), self._output_scale))
        logits = self.to_target_vocabulary(net, graph.soft_cap(logits, self._soft_cap) if self._soft_cap else logits)
        if not self.has_bias:
            return logits
        net.end_stage(logits)
        previous = graph.embed(weights.vocabulary_table(f"{_MARKOV_PREFIX}1", self.target.vocab_size, self._bias_rank))
        bias_head = weights.vocabulary_table(f"{_MARKOV_PREFIX}2", self.outputs, self._bias_rank, order)
        return self.to_target_vocabulary(net, graph.linear_listed(net.wanted_rows(previous), bias_head))

    @classmethod
    def gguf_layout(cls, config: Mapping[str, Any]) -> GgufLayout:
        return cls.gguf._replace(names={**Gemma4.gguf.names, **_GGUF_NAMES}) if _is_gemma(config) else cls.gguf

    @classmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        # Multimodal RoPE equals plain RoPE when the input is text.
        keys.ignore("rope.dimension_sections")
        keys.ignore("has_confidence_head")
        config, bias = Qwen3.from_gguf(keys), keys.tensors.get("markov_w1.weight")
        if "blk.0.post_ffw_norm.weight" in keys.tensors:
            keys.require_neutral("attention.scale", 1)
            keys.require_neutral("hidden_activation", "gelu_pytorch_tanh")
            config |= {
                "model_type": Gemma4.model_type,
                "global_head_dim": config["head_dim"],
                "attention_k_eq_v": "blk.0.attn_v.weight" not in keys.tensors,
                "hidden_size_per_layer_input": 0,
                "rope_parameters": {FULL: {}, SLIDING: {}},
            }
        return config | {
            "aux_hidden_state_layer_ids": keys.numbers("target_layers"),
            "block_size": keys.size("block_size", 16),
            "mask_token_id": keys.special_token_id("mask"),
            "markov_rank": bias.shape[-1] if bias else 0,
            "sample_from_anchor": keys.get("sample_from_anchor", bool, bias is not None),
            "is_causal": keys.get("attention.causal", bool) if "attention.causal" in keys else None,
            "input_embedding_scale": keys.get("embedding_scale", float, 0.0) or None,
            "output_multiplier": keys.get("logit_scale", float, 0.0) or None,
            "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0),
        }


def _is_gemma(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")).startswith("gemma4")
