"""Multi-head latent attention (MLA), whose KV cache holds one small vector for each token, which all heads share.

A head's key and value are linear maps of that latent. They are never computed: the key's map is absorbed into the
query, and the value's map is applied to the weighted sum of the latents.
"""

from dataclasses import dataclass

from forecheck import _core
from forecheck._core import Matrix
from forecheck.checkpoints.tensors import TransposedCopy
from forecheck.models.layers import LayerGroup, RmsNorm
from forecheck.models.recorder import Recorder
from forecheck.models.rope import Rope


@dataclass(frozen=True, eq=False)
class LatentAttention:
    heads: int
    query_rank: int | None  # the width to which queries are compressed on their way, if they are
    latent_dim: int
    nope_dim: int  # the dimensions of a query head that RoPE leaves alone
    rope_dim: int
    value_dim: int
    scale: float
    rope: Rope
    interleaves_rope: bool  # whether RoPE pairs adjacent dimensions, rather than those of the two halves
    norm: RmsNorm
    bias: bool
    module = "self_attn"

    @property
    def cache(self) -> LayerGroup:
        return LayerGroup(_core.latent_bytes(self._cached_dim))

    def parameters(self, width: int) -> int:
        queries = self.query_rank * (width + self._query_width) if self.query_rank else width * self._query_width
        maps = self.heads * (self.nope_dim + self.value_dim) * self.latent_dim
        return queries + maps + (self._cached_dim + self.heads * self.value_dim) * width

    def record(self, net: Recorder, x: int, name: str) -> int:
        graph, heads, head_dim = net.graph, self.heads, self.nope_dim + self.rope_dim
        key_maps, value_maps = self._head_maps(net, name)
        queries, compressed = self._project(net, x, name)
        latents, rope_keys = net.split(compressed, self.latent_dim, self.rope_dim)
        latents = self.norm.record(net, latents, f"{name}.kv_a_layernorm", self.latent_dim)
        cached = graph.concat(latents, self._rotate(net, rope_keys))
        absorbed = graph.head_linear(plain := graph.head_columns(queries, head_dim, 0, self.nope_dim), heads, key_maps)
        lora = net.lora and net.lora.for_heads(
            f"{name}.kv_b_proj", heads, self.nope_dim, self.value_dim, self.latent_dim
        )
        absorbed = graph.add(absorbed, lora.absorb_keys(plain)) if lora else absorbed
        rope_queries = self._rotate(net, graph.head_columns(queries, head_dim, self.nope_dim, self.rope_dim))
        mixed = graph.attend_latent(graph.concat(absorbed, rope_queries, heads), cached, self.scale)
        mixed = graph.head_columns(mixed, self._cached_dim, 0, self.latent_dim)
        values = graph.head_linear(mixed, heads, value_maps)
        values = graph.add(values, lora.expand_values(mixed)) if lora else values
        return net.linear(values, heads * self.value_dim, f"{name}.o_proj", net.width, self.bias)

    @property
    def _cached_dim(self) -> int:
        return self.latent_dim + self.rope_dim

    @property
    def _query_width(self) -> int:
        return self.heads * (self.nope_dim + self.rope_dim)

    def _project(self, net: Recorder, x: int, name: str) -> tuple[int, int]:
        """The queries, and the latent beside the one key that RoPE rotates."""
        compressed = net.linear(x, net.width, f"{name}.kv_a_proj_with_mqa", self._cached_dim, self.bias)
        if not (rank := self.query_rank):
            return net.linear(x, net.width, f"{name}.q_proj", self._query_width), compressed
        narrow = net.linear(x, net.width, f"{name}.q_a_proj", rank, self.bias)
        narrow = self.norm.record(net, narrow, f"{name}.q_a_layernorm", rank)
        return net.linear(narrow, rank, f"{name}.q_b_proj", self._query_width), compressed

    def _rotate(self, net: Recorder, heads: int) -> int:
        if self.interleaves_rope:  # Queries and keys are reordered alike, which changes no score.
            even, odd = (net.graph.head_columns(heads, 2, start, 1) for start in (0, 1))
            heads = net.graph.concat(even, odd, net.graph.width(heads) // self.rope_dim)
        return net.rotate(heads, self.rope.frequencies, self.rope.attention_factor, self.rope_dim)

    def _head_maps(self, net: Recorder, name: str) -> tuple[Matrix, Matrix]:
        """Each head's map from its query to the latents' space, and its map from there to its value."""
        weights, heads, nope, latent = net.weights, self.heads, self.nope_dim, self.latent_dim
        if f"{name}.k_b_proj.weight" in weights:  # GGUF stores the two apart, with the first transposed.
            keys = weights.head_slices(f"{name}.k_b_proj", heads, latent, nope)
            values = weights.head_slices(f"{name}.v_b_proj", heads, self.value_dim, latent)
            weights.ignore(f"{name}.kv_b_proj.weight")  # ik_llama.cpp's converter keeps the joined matrix as well.
        else:
            both = weights.head_slices(f"{name}.kv_b_proj", heads, nope + self.value_dim, latent)
            keys = [TransposedCopy.of(head.row_range(0, nope)) for head in both]
            values = [head.row_range(nope, head.rows) for head in both]
        return weights.head_matrices(keys), weights.head_matrices(values)
