"""Records B·A·x beside a layer's own product. Merging it into quantised weights would round a small update away."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from forecheck import _core
from forecheck.checkpoints.tensors import Floats
from forecheck.errors import ModelError
from forecheck.models.lora.updates import Update, Updates
from forecheck.models.packing import ROW_PADDING

# Up to this total rank, the layers of a projection share one B. Its zero blocks then cost less than more matmuls would.
_MAX_JOINT_RANK = 64


class LatentUpdate(NamedTuple):
    """Records what an adapter adds to latent attention's two maps, each of which differs from head to head."""

    absorb_keys: Callable[[int], int]  # from queries to the latents' space
    expand_values: Callable[[int], int]  # from the latents' space to values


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
        a, b = _packable(update)
        reduced = graph.linear(x, self._matrix(a))  # [rows, rank]
        bounds = list(itertools.pairwise(itertools.accumulate(outputs.values(), initial=0)))
        if len(a) <= _MAX_JOINT_RANK:
            joint = self._expand(reduced, b, update.bias)
            changes = [graph.columns(joint, start, end - start) for start, end in bounds]
        else:
            changes = [self._expand_block(reduced, b[start:end], update.bias[start:end]) for start, end in bounds]
        return list(map(graph.add, results, changes))

    def add_to_embedding(self, embedded: int, layer: str, vocab_size: int) -> int:
        graph = self._graph
        if not (update := self.updates.find({layer: graph.width(embedded)}, vocab_size)):
            return embedded
        a, b = _packable(update)
        return graph.add(embedded, self._expand(graph.embed(self._matrix(a.T)), b, update.bias))

    def for_heads(self, layer: str, heads: int, key_dim: int, value_dim: int, latent_dim: int) -> LatentUpdate | None:
        """The update to latent attention's `layer`, which has each head's rows for its key and then for its value."""
        if not (update := self.updates.find({layer: heads * (key_dim + value_dim)}, latent_dim)):
            return None
        a, b = _packable(update)
        a = np.broadcast_to(a, (heads, *a.shape))  # [heads, rank, latent_dim]
        b = b.reshape(heads, key_dim + value_dim, -1)
        # A bias on the keys moves all of a query's scores alike, and so changes nothing.
        bias = update.bias.reshape(heads, -1)[:, key_dim:].ravel()
        return LatentUpdate(
            lambda queries: self._by_head(self._by_head(queries, b[:, :key_dim].swapaxes(1, 2)), a.swapaxes(1, 2)),
            lambda latents: self._shift(self._by_head(self._by_head(latents, a), b[:, key_dim:]), bias),
        )

    def _by_head(self, x: int, maps: Floats) -> int:
        return self._graph.head_linear(x, len(maps), self._matrix(np.concatenate(maps)))

    def _expand(self, reduced: int, b: Floats, bias: Floats) -> int:
        return self._shift(self._graph.linear(reduced, self._matrix(b)), bias)

    def _shift(self, x: int, bias: Floats) -> int:
        return self._graph.affine(x, [1.0] * bias.size, bias.tolist()) if bias.any() else x

    def _expand_block(self, reduced: int, b: Floats, bias: Floats) -> int:
        """Like `_expand`, without the columns of zeros on either side of B."""
        used = np.flatnonzero(b.any(axis=0)).tolist() or [0]
        first, end = used[0], used[-1] + 1
        return self._expand(self._graph.columns(reduced, first, end - first), b[:, first:end], bias)

    def _matrix(self, values: Floats) -> _core.Matrix:
        rows, columns = values.shape
        matrix = _core.Matrix(*self._layout, rows, columns)
        if not matrix.fill(0, np.ascontiguousarray(values).view(np.uint8), "f32"):
            raise ModelError("An adapter's weights are too large for its scale. The file is probably corrupt.")
        self.packed_bytes += _core.packed_bytes(*self._layout, rows, columns)
        return matrix


def _packable(update: Update) -> tuple[Floats, Floats]:
    """A and B with the same product, rescaled for 8 bits, and padded so that B's inputs need no step of their own.

    A block of 8-bit values shares one 16-bit scale. So each rank gets the same magnitude in A as in B, which keeps a
    small B from underflowing, and makes a rank's share of a block's range follow its share of the update.
    """
    roots_a, roots_b = np.sqrt(np.abs(update.a).max(axis=1)), np.sqrt(np.abs(update.b).max(axis=0))
    a = update.a / np.where(roots_a, roots_a, 1)[:, None] * roots_b[:, None]
    b = update.b / np.where(roots_b, roots_b, 1) * roots_a
    padding = (0, -len(a) % ROW_PADDING)
    return np.pad(a, (padding, (0, 0))), np.pad(b, ((0, 0), padding))
