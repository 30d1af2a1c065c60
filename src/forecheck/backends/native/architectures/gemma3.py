"""Gemma 3's text model: Qwen3's heads, with GELU, a scaled embedding, and a norm after each block too."""

from forecheck.backends.native._core import Matrix
from forecheck.backends.native.architectures.qwen3 import Qwen3


class Gemma3(Qwen3):
    def embed(self, table: Matrix) -> int:
        width = self.config.hidden_size
        return self.graph.affine(self.graph.embed(table), [width**0.5] * width, [0.0] * width)

    def layer(self, hidden: int, name: str, layer: int) -> int:
        mixed = self.attention(self.norm(hidden, f"{name}.input_layernorm"), f"{name}.self_attn", layer)
        hidden = self.live_rows(self.graph.add(hidden, self.norm(mixed, f"{name}.post_attention_layernorm")), layer)
        fed = self.feed_forward(self.norm(hidden, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp")
        return self.graph.add(hidden, self.norm(fed, f"{name}.post_feedforward_layernorm"))

    def norm_weight(self, stored: list[float]) -> list[float]:
        return [1 + value for value in stored]

    def gated(self, gate: int, up: int) -> int:
        return self.graph.gelu_gate(gate, up)
