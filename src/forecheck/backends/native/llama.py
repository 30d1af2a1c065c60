"""The Llama architecture."""

from forecheck.backends.native._core import Graph
from forecheck.backends.native.weights import Weights
from forecheck.checkpoints.config import ModelConfig


def record(graph: Graph, weights: Weights, config: ModelConfig) -> int:
    """Records one pass, and returns its logits [wanted rows, vocabulary]."""
    width, inner = config.hidden_size, config.intermediate_size
    query_width, key_width = config.heads * config.head_dim, config.kv_heads * config.head_dim

    def norm(x: int, name: str) -> int:
        return graph.rms_norm(x, weights.vector(name, width), config.norm_epsilon)

    def attention(x: int, name: str, angles: int) -> int:
        stacked = {f"{name}.q_proj": query_width, f"{name}.k_proj": key_width, f"{name}.v_proj": key_width}
        projected = graph.linear(x, weights.matrix(stacked, width))
        rotated = graph.rotate(graph.columns(projected, 0, query_width + key_width), angles)
        queries = graph.columns(rotated, 0, query_width)
        keys = graph.columns(rotated, query_width, key_width)
        values = graph.columns(projected, query_width + key_width, key_width)
        mixed = graph.attend(queries, keys, values, config.head_dim, config.head_dim**-0.5)
        return graph.linear(mixed, weights.matrix({f"{name}.o_proj": width}, query_width))

    def feed_forward(x: int, name: str) -> int:
        both = graph.linear(x, weights.matrix({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, width))
        gated = graph.silu_gate(graph.columns(both, 0, inner), graph.columns(both, inner, inner))
        return graph.linear(gated, weights.matrix({f"{name}.down_proj": width}, inner))

    embedding, head = weights.embedding_and_head("model.embed_tokens", "lm_head", config)
    angles = graph.angles(config.rope_frequencies)
    hidden = graph.embed(embedding)  # [rows, width]
    for index in range(config.layers):
        layer = f"model.layers.{index}"
        normed = norm(hidden, f"{layer}.input_layernorm")
        hidden = graph.add(hidden, attention(normed, f"{layer}.self_attn", angles))
        if index == config.layers - 1:
            # From here on nothing is cached, so the other rows are finished.
            hidden = graph.wanted_rows(hidden)
        normed = norm(hidden, f"{layer}.post_attention_layernorm")
        hidden = graph.add(hidden, feed_forward(normed, f"{layer}.mlp"))
    return graph.linear(norm(hidden, "model.norm"), head)
