"""Turns a checkpoint's tensors into packed matrices."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from forecheck import machine
from forecheck._core import Matrix, formats, interleave_memory
from forecheck.checkpoints.tensors import Reordered, Tensor, Tensors
from forecheck.errors import ModelError

# The formats that weights can be quantised to on load, and those that can only be read from a GGUF file.
FORMATS = tuple(name for name, is_converted, *_ in formats() if is_converted)
PREQUANTISED_FORMATS = tuple(name for name, is_converted, *_ in formats() if not is_converted)
# The formats that the core decodes itself. Any other is decoded to f32 in Python first.
_SOURCE_FORMATS = tuple(name for name, _, is_decoded, _ in formats() if is_decoded)
_CODEBOOK_FORMATS = tuple(name for name, *_, has_codebook in formats() if has_codebook)
# Each expert's rows are padded to a multiple of this number.
EXPERT_PADDING = 32
# At 4 bits a small draft is wrong so much more often that its quicker steps do not make up for it.
DRAFT_FORMAT = "q5_0"
# A pseudo-format: each tensor keeps the format that its file has.
STORED = "stored"


def vocabulary_format(weights_format: str) -> str:
    """The format for the embedding and the LM head, which lose too much at 4 or 5 bits for the little saved."""
    return "q8_0" if weights_format in ("q4_0", "q5_0") else weights_format


def packed_format(tensor: Tensor, weights_format: str) -> str:
    """The format in which a tensor runs. MXFP4 is always kept, since its model was trained in it.

    A stored type without kernels becomes q8_0, which has more bits and so loses next to nothing.
    """
    if weights_format != STORED and tensor.format != "mxfp4":
        return weights_format
    return tensor.format if tensor.format in FORMATS + PREQUANTISED_FORMATS else "q8_0"


class Weights:
    """Hands out empty matrices while an architecture is recorded, and fills them all afterwards.

    A missing or misshapen tensor is thus reported before the slow part of loading begins.
    """

    def __init__(self, tensors: Tensors, kernel_path: str, weights_format: str) -> None:
        self._tensors = tensors
        self._kernel_path = kernel_path
        self._format = weights_format
        self._unfilled: list[tuple[Matrix, str, int, Tensor]] = []
        self._used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def vector(self, name: str, *shape: int) -> list[float]:
        return self._take(name, *shape).vector()

    def find(self, name: str) -> Tensor | None:
        return self._tensors.find(name)

    def first_tensor_of(self, matrix: Matrix) -> Tensor:
        return next(tensor for own, *_, tensor in self._unfilled if own is matrix)

    def ids(self, name: str, count: int) -> NDArray[np.intp]:
        return self._tensors.ids(name, count)

    def ignore(self, *names: str) -> None:
        self._used.update(names)

    def experts(self, layers: Sequence[str], rows: int, columns: int, bias: bool) -> tuple[Matrix, list[float]]:
        """Stacks the same linear layer of every expert, with the biases, for `Graph.expert_linear`."""
        padding = -rows % EXPERT_PADDING
        matrix = self._stack([self._take(f"{layer}.weight", rows, columns) for layer in layers], self._format, padding)
        biases = (self.vector(f"{layer}.bias", rows) + [0.0] * padding for layer in layers if bias)
        return matrix, list(itertools.chain.from_iterable(biases))

    def fused_matrices(self, rows_by_layer: Mapping[str, int], columns: int) -> Iterator[tuple[Matrix, list[str]]]:
        """Fuses consecutive layers of one format into a matrix. Yields each matrix with its layers' names."""
        tensors = {layer: self._take(f"{layer}.weight", rows, columns) for layer, rows in rows_by_layer.items()}
        for _, run in itertools.groupby(tensors, lambda layer: packed_format(tensors[layer], self._format)):
            layers = list(run)
            yield self._stack([tensors[layer] for layer in layers], self._format), layers

    def unquantised_matrix(self, layer: str, rows: int, columns: int) -> Matrix:
        """A matrix in its stored format, for one that is too small to be worth quantising."""
        return self._stack([self._take(f"{layer}.weight", rows, columns)], STORED)

    def vocabulary_table(self, layer: str, rows: int, columns: int, order: NDArray[np.intp] | None = None) -> Matrix:
        """An embedding or an LM head. `order` lists the stored rows to take, if not all in their own order."""
        tensor = self._take(f"{layer}.weight", rows, columns)
        return self._stack([tensor if order is None else Reordered.of(tensor, order)], vocabulary_format(self._format))

    def embedding_and_head(
        self, embedding: str, head: str, shape: tuple[int, int], is_tied: bool
    ) -> tuple[Matrix, Matrix]:
        """The embedding and the LM head. As in transformers, a distinct stored head overrides `is_tied`."""
        table = self.vocabulary_table(embedding, *shape)
        if is_tied and not self._tensors.differs(f"{head}.weight", f"{embedding}.weight"):
            self.ignore(f"{head}.weight")
            return table, table
        return table, self.vocabulary_table(head, *shape)

    def fill(self, threads: int) -> None:
        self._tensors.refuse_unused(self._used)
        # Any thread may read any weight, so every NUMA node's memory should serve its share of each matrix.
        nodes = machine.numa_nodes()
        executor = ThreadPoolExecutor(threads, initializer=lambda: len(nodes) > 1 and interleave_memory(nodes))
        try:
            filled = executor.map(lambda job: _fill(*job), self._unfilled)
            for _ in tqdm(filled, "Loading", len(self._unfilled), leave=False, disable=None, delay=0.5):
                pass
        finally:
            executor.shutdown(cancel_futures=True)
        self._tensors.require_unchanged()

    def _take(self, name: str, *shape: int) -> Tensor:
        self._used.add(name)
        return self._tensors.get(name, *shape)

    def _stack(self, tensors: Sequence[Tensor], weights_format: str, padding: int = 0) -> Matrix:
        packed_as, heights = packed_format(tensors[0], weights_format), [each.shape[0] + padding for each in tensors]
        matrix = Matrix(self._kernel_path, packed_as, sum(heights), tensors[0].shape[1])
        if packed_as in _CODEBOOK_FORMATS:
            from forecheck.checkpoints.gguf.tensors import codebook  # Late, to spare importing `gguf`.

            matrix.set_codebook(codebook(packed_as))
        for tensor, first_row in zip(tensors, itertools.accumulate(heights, initial=0), strict=False):
            self._unfilled.append((matrix, packed_as, first_row, tensor))
        return matrix


def _fill(matrix: Matrix, packed_as: str, first_row: int, tensor: Tensor) -> None:
    is_readable = tensor.format in (packed_as, *_SOURCE_FORMATS)
    for offset, rows in tensor.chunks() if is_readable else tensor.float_chunks():
        if not matrix.fill(first_row + offset, rows.view(np.uint8), tensor.format if is_readable else "f32"):
            raise ModelError(
                f"In {tensor.path}, {tensor.name} holds NaN, infinity or a value too large for "
                f"{packed_as}. The file is probably corrupt: download or copy it again."
            )
