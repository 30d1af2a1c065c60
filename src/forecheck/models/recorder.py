"""Builds a forward pass as a compute graph for the core. An `int` such as `x` or `hidden` is a node of that graph."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from forecheck._core import Graph, Matrix
from forecheck.models.lora.recording import LoraRecorder
from forecheck.models.weights import Weights


class AttentionInputs(NamedTuple):
    queries: int
    keys: int
    values: int
    head_dim: int
    scale: float
    window: int | None


class Recorder:
    tables: tuple[Matrix, Matrix]  # the embedding and the LM head
    lora: LoraRecorder | None = None  # set if the model has adapters
    has_constant_position = False  # whether RoPE gives every row the first position after the cached tokens

    def __init__(self, graph: Graph, weights: Weights, width: int, last_full_state: int = 0) -> None:
        """`hidden_states` up to the index `last_full_state` are computed for every row, for a draft head to read."""
        self.graph = graph
        self.weights = weights
        self.width = width  # the hidden size
        self.shared: dict[str, int] = {}  # graph nodes that one layer makes and later ones read
        self.hidden_states: list[int] = []  # each layer's input, and then the final norm's input and output
        self.last_full_state = last_full_state
        self._has_dropped_rows = False
        self._angles: dict[tuple[tuple[float, ...], float], int] = {}

    def add_hidden_state(self, hidden: int) -> int:
        self.hidden_states.append(hidden)
        return hidden

    def wanted_rows(self, x: int) -> int:
        """Keeps only the rows whose logits are wanted. Calls after the first change nothing."""
        had_dropped, self._has_dropped_rows = self._has_dropped_rows, True
        return x if had_dropped else self.graph.wanted_rows(x)

    def attend(self, name: str, inputs: AttentionInputs, sinks: list[float], view: str) -> int:
        """Caches the keys and values of the layer `name`, and attends."""
        return self.graph.attend(*inputs, sinks, view)

    def attend_both_ways(self, inputs: AttentionInputs) -> int:
        """Attends to a text that is whole in the pass. No later pass reads the cache, so all layers reuse one's."""
        queries, keys, values, head_dim, scale, window = inputs
        kind = f"{self.graph.width(keys)} columns of {head_dim} within {window}"
        self.shared[kind] = self.graph.store(keys, values, head_dim, window, self.shared.get(kind))
        return self.graph.attend_shared(queries, self.shared[kind], scale, "both_ways")

    def attend_shared(self, queries: int, kind: str, scale: float, view: str) -> int:
        return self.graph.attend_shared(queries, self.shared[kind], scale, view)

    def project(
        self, x: int, width: int, outputs: Mapping[str, int], bias: bool, fused: str | None = None
    ) -> list[int]:
        """Applies each named linear layer to `x` [rows, width]. Layers of one format are fused into one matmul.

        A checkpoint may store them as the one layer `fused`, with their rows in the same order.
        """
        results = self._project_base(x, width, outputs, bias, fused)
        return self.lora.add_to_projection(x, results, outputs, fused) if self.lora else results

    def _project_base(
        self, x: int, width: int, outputs: Mapping[str, int], bias: bool, fused: str | None = None
    ) -> list[int]:
        if fused and f"{fused}.weight" in self.weights:
            (together,) = self._project_base(x, width, {fused: sum(outputs.values())}, bias)
            return self.split(together, *outputs.values())
        results = []
        for matrix, members in self.weights.fused_matrices(outputs, width):
            stacked, start = self.graph.linear(x, matrix), 0
            if bias:
                shift = [value for name in members for value in self.weights.vector(f"{name}.bias", outputs[name])]
                stacked = self.graph.affine(stacked, [1.0] * len(shift), shift)
            for name in members:
                results.append(self.graph.columns(stacked, start, outputs[name]))
                start += outputs[name]
        return results

    def linear(self, x: int, width: int, name: str, outputs: int, bias: bool = False) -> int:
        return self.project(x, width, {name: outputs}, bias)[0]

    def matmul(self, x: int, name: str, matrix: Matrix) -> int:
        """Applies the linear layer `name`, whose matrix the caller has loaded, such as the LM head."""
        product = self.graph.linear(x, matrix)
        return self.lora.add_to_projection(x, [product], {name: matrix.shape[0]})[0] if self.lora else product

    def adapt_embedding(self, embedded: int, name: str = "model.embed_tokens") -> int:
        """Adds the adapters' updates to what was read from the embedding table."""
        return self.lora.add_to_embedding(embedded, name, self.tables[0].shape[0]) if self.lora else embedded

    def split(self, x: int, *widths: int) -> list[int]:
        """Divides the columns of `x` into consecutive parts of these widths."""
        starts = itertools.accumulate(widths, initial=0)
        return [self.graph.columns(x, start, width) for start, width in zip(starts, widths, strict=False)]

    def scale(self, x: int, factor: float, width: int | None = None) -> int:
        width = width or self.width
        return x if factor == 1 else self.graph.affine(x, [factor] * width, [0.0] * width)

    def add_bias(self, x: int, name: str, width: int) -> int:
        return self.graph.affine(x, [1.0] * width, self.weights.vector(name, width))

    def rotate(
        self, heads: int, frequencies: tuple[float, ...], gain: float, head_dim: int, axes: tuple[int, ...] = ()
    ) -> int:
        """Applies RoPE. The angles are computed once per pass, however many layers share them."""
        graph, key = self.graph, (frequencies, gain)
        if key not in self._angles:
            self._angles[key] = (
                graph.grid_angles(*key, axes) if axes else graph.angles(*key, self.has_constant_position)
            )
        return graph.rotate(heads, self._angles[key], head_dim)
