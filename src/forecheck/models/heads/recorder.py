"""Records a draft head into its target's graph."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forecheck._core import Matrix
from forecheck.checkpoints.tensors import Tensor
from forecheck.models.layers import Attention
from forecheck.models.recorder import AttentionInputs, Recorder
from forecheck.models.weights import Weights

# Two quantisations of one row, at 3 bits or more, have at least this cosine similarity.
_MIN_COPY_COSINE = 0.97
_COMPARED_ROWS = 32


class HeadRecorder(Recorder):
    """A recorder for a head, whose layers write their cache in the target's pass and attend in the head's stages."""

    def __init__(self, target: Recorder, weights: Weights, width: int, is_exact: bool) -> None:
        super().__init__(target.graph, weights, width)
        self.target = target
        self.shared = dict(target.shared)
        self.views: dict[str, str] = {}  # which cached tokens each attention layer sees; see `View` in the core
        self._is_exact = is_exact

    def end_stage(self, output: int) -> None:
        self.graph.end_stage(output)
        self._angles, self._has_dropped_rows = {}, False

    def store(self, attention: Attention, x: int, layer: int, view: str) -> None:
        name = f"model.layers.{layer}.self_attn"
        keys, values = attention.project_kv(self, x, name)
        keys = attention.norm_and_rope(self, keys, f"{name}.k_norm")
        self.shared[name], self.views[name] = self.graph.store(keys, values, attention.head_dim, attention.window), view

    def attend(self, name: str, inputs: AttentionInputs, sinks: list[float], view: str) -> int:
        self.graph.store(inputs.keys, inputs.values, inputs.head_dim, inputs.window, self.shared[name])
        return self.graph.attend_shared(inputs.queries, self.shared[name], inputs.scale, self.views[name])

    def attend_shared(self, queries: int, kind: str, scale: float, view: str) -> int:
        return self.graph.attend_shared(queries, self.shared[kind], scale, "context")

    def concat_target_states(self, layers: Sequence[int]) -> int:
        joined, *others = (self.target.hidden_states[layer] for layer in layers)
        for state in others:
            joined = self.graph.concat(joined, state)
        return joined

    def load_or_share_tables(
        self, outputs: int, order: NDArray[np.intp] | None, special_rows: Sequence[int] = ()
    ) -> None:
        """Sets `tables`, sharing the target's if the head lacks its own or has a copy. `order` is of LM head rows."""
        embedding, lm_head = self.target.tables
        self.tables = (
            self._table("model.embed_tokens", embedding.shape[0], None, embedding, special_rows),
            self._table("lm_head", outputs, order, lm_head, special_rows),
        )

    def _table(
        self, name: str, rows: int, order: NDArray[np.intp] | None, shared: Matrix, special_rows: Sequence[int]
    ) -> Matrix:
        tensor, could_share = self.weights.find(f"{name}.weight"), order is None and (rows, self.width) == shared.shape
        if could_share and (tensor is None or self._is_copy(tensor, shared, special_rows)):
            self.weights.ignore(f"{name}.weight")
            return shared
        return self.weights.vocabulary_table(name, rows, self.width, order)

    def _is_copy(self, tensor: Tensor, shared: Matrix, special_rows: Sequence[int]) -> bool:
        """Whether `tensor` equals the target's matrix up to quantisation, judged by a sample of rows."""
        original = self.target.weights.first_tensor_of(shared)
        if self._is_exact or not tensor.decodable or tensor.shape != shared.shape:
            return False
        rows = [*range(0, tensor.rows, max(1, tensor.rows // _COMPARED_ROWS)), *special_rows]
        ours, theirs = _rows(tensor, rows), _rows(original, rows)  # [rows, width]
        squares = np.maximum((ours**2).sum(1), (theirs**2).sum(1))
        return bool(((ours * theirs).sum(1) >= _MIN_COPY_COSINE * squares).all())


def _rows(tensor: Tensor, rows: Sequence[int]) -> NDArray[np.float64]:
    return np.array([tensor.slice_at(tensor.name, row, tensor.shape[1]).vector() for row in rows])
