"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values alone."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from forecheck import checks
from forecheck.checkpoints.gguf.layout import GgufLayout
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.models.architecture import KnownDraft
from forecheck.models.architectures.llama import GGUF_NAMES, Llama, layer_types
from forecheck.models.config import Config
from forecheck.models.layers import Attention, FeedForward


class Qwen(Llama):
    """The base of Qwen2 and Qwen3, which have an optional sliding window from layer `max_window_layers` on."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def sliding_layers(self, config: Config, count: int) -> list[bool]:
        if not config.flag("use_sliding_window"):
            return [False] * count
        first = checks.integer("max_window_layers", config.values.get("max_window_layers"), 0)
        return [index >= first for index in range(count)]

    @classmethod
    def windows_from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        return layer_types(keys, keys.window_with_same_rope())


class Qwen2(Qwen):
    model_type = "qwen2"
    gguf = GgufLayout("qwen2", GGUF_NAMES)
    siblings: ClassVar = {("<|im_end|>", 151645): KnownDraft("Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-0.5B", 494e6)}

    def attention(self, config: Config, is_sliding: bool) -> Attention:
        return replace(super().attention(config, is_sliding), qkv_bias=True, output_bias=False)

    def feed_forward(self, config: Config) -> FeedForward:
        return super().feed_forward(config | {"mlp_bias": False})
