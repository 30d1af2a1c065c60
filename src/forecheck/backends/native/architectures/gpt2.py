"""GPT-2: learnt positions, layer norms, and a bias on everything."""

from forecheck.backends.native.architectures.base import Architecture


class GPT2(Architecture):
    def record(self) -> int:
        graph, config = self.graph, self.config
        embedding, head = self.weights.embedding_and_head("wte", "lm_head", config)
        positions = self.weights.exact_table("wpe", config.context, config.hidden_size)
        hidden = graph.add(graph.embed(embedding), graph.embed_positions(positions))  # [rows, width]
        for layer in range(config.layers):
            name = f"h.{layer}"
            hidden = graph.add(hidden, self.attention(self.norm(hidden, f"{name}.ln_1"), f"{name}.attn", layer))
            hidden = self.live_rows(hidden, layer)
            hidden = graph.add(hidden, self.feed_forward(self.norm(hidden, f"{name}.ln_2"), f"{name}.mlp"))
        return graph.linear(self.norm(hidden, "ln_f"), head)

    def norm(self, x: int, name: str) -> int:
        width = self.config.hidden_size
        normed = self.graph.rms_norm(self.graph.centre(x), [1.0] * width, self.config.norm_epsilon)
        weight, bias = (self.weights.vector(f"{name}.{part}", width) for part in ("weight", "bias"))
        return self.graph.affine(normed, weight, bias)

    def attention(self, x: int, name: str, layer: int) -> int:
        config, width = self.config, self.config.hidden_size
        (heads,) = self.project(x, width, {f"{name}.c_attn": 3 * width}, bias=True)
        queries, keys, values = (self.graph.columns(heads, part * width, width) for part in range(3))
        mixed = self.graph.attend(queries, keys, values, config.head_dim, config.attention[layer].scale)
        return self.project(mixed, width, {f"{name}.c_proj": width}, bias=True)[0]

    def feed_forward(self, x: int, name: str) -> int:
        width, inner = self.config.hidden_size, self.config.intermediate_size
        (wide,) = self.project(x, width, {f"{name}.c_fc": inner}, bias=True)
        return self.project(self.graph.gelu(wide), inner, {f"{name}.c_proj": width}, bias=True)[0]
