"""Llama, in steps that its descendants override."""

from functools import cached_property

from forecheck.backends.native._core import Matrix
from forecheck.backends.native.architectures.base import Architecture


class Llama(Architecture):
    def record(self) -> int:
        embedding, head = self.weights.embedding_and_head("model.embed_tokens", "lm_head", self.config)
        hidden = self.embed(embedding)  # [rows, width]
        for layer in range(self.config.layers):
            hidden = self.layer(hidden, f"model.layers.{layer}", layer)
        return self.graph.linear(self.norm(hidden, "model.norm"), head)

    def embed(self, table: Matrix) -> int:
        return self.graph.embed(table)

    def layer(self, hidden: int, name: str, layer: int) -> int:
        mixed = self.attention(self.norm(hidden, f"{name}.input_layernorm"), f"{name}.self_attn", layer)
        hidden = self.live_rows(self.graph.add(hidden, mixed), layer)
        normed = self.norm(hidden, f"{name}.post_attention_layernorm")
        return self.graph.add(hidden, self.feed_forward(normed, f"{name}.mlp"))

    def norm(self, x: int, name: str, width: int | None = None) -> int:
        """Of the whole row, or of each head of this `width`."""
        weight = self.norm_weight(self.weights.vector(f"{name}.weight", width or self.config.hidden_size))
        return self.graph.rms_norm(x, weight, self.config.norm_epsilon)

    def norm_weight(self, stored: list[float]) -> list[float]:
        return stored

    def attention(self, x: int, name: str, layer: int) -> int:
        config, (scale, window, frequencies) = self.config, self.config.attention[layer]
        queries, keys, values = self.heads(x, name)
        queries, keys = (self.graph.rotate(heads, self._angles[frequencies]) for heads in (queries, keys))
        mixed = self.graph.attend(queries, keys, values, config.head_dim, scale, window)
        outputs = {f"{name}.o_proj": config.hidden_size}
        return self.project(mixed, config.heads * config.head_dim, outputs, self.has_bias("output"))[0]

    def heads(self, x: int, name: str) -> list[int]:
        """Queries, keys and values [rows, heads * head_dim], before they are rotated."""
        config = self.config
        counts = {"q_proj": config.heads, "k_proj": config.kv_heads, "v_proj": config.kv_heads}
        outputs = {f"{name}.{part}": count * config.head_dim for part, count in counts.items()}
        return self.project(x, config.hidden_size, outputs, self.has_bias("heads"))

    def feed_forward(self, x: int, name: str) -> int:
        width, inner, bias = self.config.hidden_size, self.config.intermediate_size, self.has_bias("mlp")
        gate, up = self.project(x, width, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, bias)
        return self.project(self.gated(gate, up), inner, {f"{name}.down_proj": width}, bias)[0]

    def gated(self, gate: int, up: int) -> int:
        return self.graph.silu_gate(gate, up)

    def has_bias(self, part: str) -> bool:
        """`part` is "heads" or "output", of the attention, or "mlp"."""
        return self.config.mlp_bias if part == "mlp" else self.config.attention_bias

    @cached_property
    def _angles(self) -> dict[tuple[float, ...], int]:
        """Computed once in a pass for each rope, however many layers share it."""
        ropes = dict.fromkeys(attention.rope_frequencies for attention in self.config.attention)
        return {frequencies: self.graph.angles(frequencies) for frequencies in ropes}
