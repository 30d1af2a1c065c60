"""Records B·A·x beside a layer's own product. Merging it into quantised weights would round a small update away."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from forecheck import _core
from forecheck.checkpoints.tensors import Floats
from forecheck.errors import ModelError
from forecheck.models.lora.updates import Update, Updates


class LoraRecorder:
    def __init__(self, graph: _core.Graph, updates: Updates, kernel_path: str, packed_as: str) -> None:
        self._graph, self.updates, self._layout = graph, updates, (kernel_path, packed_as)
        self.packed_bytes = 0  # of the factors, which stay in memory even if the model is streamed

    def add_to_projection(
        self, x: int, results: Sequence[int], outputs: Mapping[str, int], fused: str | None = None
    ) -> list[int]:
        """Updates the `results` of the layers `outputs`, which all read `x` and so share one matmul with A."""
        graph = self._graph
        if not (update := self.updates.find(outputs, graph.width(x), fused)):
            return list(results)
        return self._add(results, graph.linear(x, self._matrix(update.a)), update)

    def add_to_embedding(self, embedded: int, layer: str, vocab_size: int) -> int:
        if not (update := self.updates.find({layer: self._graph.width(embedded)}, vocab_size)):
            return embedded
        return self._add([embedded], self._graph.embed(self._matrix(update.a.T)), update)[0]

    def _add(self, results: Sequence[int], reduced: int, update: Update) -> list[int]:
        """`reduced` is A·x. Each result reads only those of its columns for which its own rows of B are not zero."""
        graph, updated = self._graph, []
        bounds = itertools.accumulate(map(graph.width, results), initial=0)
        for result, (start, end) in zip(results, itertools.pairwise(bounds), strict=True):
            b, bias, total = update.b[start:end], update.bias[start:end], result
            if (ranks := np.flatnonzero(b.any(axis=0))).size:
                first, count = int(ranks[0]), int(ranks[-1] - ranks[0] + 1)
                product = graph.linear(graph.columns(reduced, first, count), self._matrix(b[:, first : first + count]))
                total = graph.add(total, product)
            updated.append(graph.affine(total, [1.0] * bias.size, bias.tolist()) if bias.any() else total)
        return updated

    def _matrix(self, values: Floats) -> _core.Matrix:
        rows, columns = values.shape
        matrix = _core.Matrix(*self._layout, rows, columns)
        if not matrix.fill(0, np.ascontiguousarray(values).view(np.uint8), "f32"):
            raise ModelError("An adapter's weights are too large for its scale. The file is probably corrupt.")
        self.packed_bytes += _core.packed_bytes(*self._layout, rows, columns)
        return matrix
