"""Embeddings of hashed n-grams, which a layer adds to its residual streams. transformers calls this PLE."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from forecheck.errors import ModelError
from forecheck.models.hyper_connections import HyperConnections
from forecheck.models.layers import LayerGroup, convolution_cache
from forecheck.models.recorder import Recorder

TABLE = "ngram_embedding"  # part of the name of each tensor of a table
GGUF_TABLE = f"model.{TABLE}"  # A GGUF file has one table, which names no layer.


class NgramHash(NamedTuple):
    """The constants of `Graph.embed_ngrams`."""

    multipliers: list[int]
    offsets: list[int]
    sizes: list[int]


@dataclass(frozen=True, eq=False)
class NgramEmbedding:
    streams: HyperConnections
    ngram_size: int
    heads: int  # for all lengths of n-gram together
    head_dim: int
    kernel_size: int
    end_token: int
    stated_hash: NgramHash | None  # GGUF has the constants among its keys, and safetensors among the tensors

    def parameters(self, width: int) -> int:
        """Without the table, which is never loaded."""
        return self.heads * self.head_dim * (self.streams.count + 1) * width

    def caches(self, width: int) -> list[LayerGroup]:
        recent_tokens = convolution_cache(self.ngram_size, self.ngram_size)
        return [recent_tokens, convolution_cache(self.streams.count * width, self._reach)]

    def record(self, net: Recorder, hidden: int, name: str) -> int:
        """What to add to the streams: the embedding's value, as far as each stream matches its own key for it."""
        graph, streams = net.graph, self.streams
        outputs = {f"{name}.key_proj": streams.count * net.width, f"{name}.value_proj": net.width}
        keys, value = net.project(self._embed(net, f"{name}.ple_embedding"), self.heads * self.head_dim, outputs, False)
        keys, queries = (
            streams.normalise(net, keys, f"{name}.norm_key"),
            streams.normalise(net, hidden, f"{name}.norm_query"),
        )
        gates = graph.sigmoid(graph.root_similarity(keys, queries, net.width))  # [rows, streams]
        gated = graph.multiply(streams.repeat(net, value), gates)
        convolved = graph.convolve(streams.normalise(net, gated, f"{name}.norm_conv"), self._dilated_kernel(net, name))
        return graph.add(gated, graph.silu(convolved))

    @property
    def _reach(self) -> int:
        """How many tokens the convolution spans. Its taps lie `ngram_size` apart."""
        return (self.kernel_size - 1) * self.ngram_size + 1

    def _dilated_kernel(self, net: Recorder, name: str) -> list[float]:
        channels = self.streams.count * net.width
        stored = net.weights.vector(f"{name}.conv1d.weight", channels, self.kernel_size)
        kernel = [0.0] * (channels * self._reach)
        for tap in range(self.kernel_size):
            kernel[tap * self.ngram_size :: self._reach] = stored[tap :: self.kernel_size]
        return kernel

    def _embed(self, net: Recorder, name: str) -> int:
        weights, whole = net.weights, GGUF_TABLE if self.stated_hash else f"{name}.{TABLE}"
        numbered = (f"{whole}.shard_{index}.weight" for index in itertools.count())
        shards = list(itertools.takewhile(weights.__contains__, numbered)) or [f"{whole}.weight"]
        table = weights.disk_table(shards, self.head_dim)
        multipliers, offsets, sizes = self.stated_hash or NgramHash(
            weights.ids(f"{name}.layer_multipliers", self.ngram_size).tolist(),
            weights.ids(f"{name}.ngram_heads_offsets", self.heads).tolist(),
            weights.ids(f"{name}.ngram_heads_vocab_sizes", self.heads).tolist(),
        )
        if not all(0 <= offset < offset + size <= table.rows for offset, size in zip(offsets, sizes, strict=True)):
            raise ModelError(
                f"The n-gram heads' offsets and sizes do not fit the {table.rows:,} rows of {whole}. "
                "Download or convert the model again."
            )
        return net.graph.embed_ngrams(table, multipliers, offsets, sizes, self.end_token)
