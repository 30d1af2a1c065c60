"""SmolLM3: Llama in which some layers have no rope."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from forecheck.checkpoints.gguf.layout import GgufLayout
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.models.architectures.llama import GGUF_NAMES, Llama
from forecheck.models.config import Config
from forecheck.models.layers import Attention


class SmolLM3(Llama):
    model_type = "smollm3"
    defaults: ClassVar = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
    }
    gguf = GgufLayout("smollm3", GGUF_NAMES, interleaves_rope=True)
    siblings: ClassVar = {}

    def mixers(self, config: Config, count: int) -> Sequence[Attention]:
        pairs = zip(self.attentions(config, count), _has_rope(config, count), strict=True)
        return [attention if has_rope else replace(attention, rope=None) for attention, has_rope in pairs]

    def sliding_layers(self, config: Config, count: int) -> list[bool]:
        return [config.flag("use_sliding_window") and not has_rope for has_rope in _has_rope(config, count)]

    @classmethod
    def windows_from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        """Published GGUF files record neither a window nor the layers without RoPE, which default to every fourth."""
        return {"no_rope_layers": keys.flags("attention.rope_pattern")}


def _has_rope(config: Config, count: int) -> list[bool]:
    """In spite of its name, `no_rope_layers` has a 1 for each layer that does use RoPE."""
    period = config.size("no_rope_layer_interval", 4)
    return config.by_layer("no_rope_layers", count, [0, 1]) or [(index + 1) % period != 0 for index in range(count)]
