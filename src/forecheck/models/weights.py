"""Turns a checkpoint's tensors into packed matrices."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from forecheck._core import DiskTable, Matrix, formats
from forecheck.checkpoints.tensors import Floats, Reordered, Tensor, Tensors, TransposedCopy
from forecheck.checkpoints.weights_file import WeightsFile
from forecheck.errors import ModelError
from forecheck.models.packing import ROW_PADDING, MatrixSource, numa_initializer
from forecheck.models.streaming import Access, WeightStreamer, read_errors_as_model_errors

# The formats that weights can be quantised to on load. The others can only be read from a GGUF file.
FORMATS = tuple(name for name, is_converted, *_ in formats() if is_converted)
_CODEBOOK_FORMATS = tuple(name for name, *_, has_codebook in formats() if has_codebook)
FLOAT_FORMATS = ("f32", "f16", "bf16")
# At 4 bits a small draft is wrong so much more often that its quicker steps do not make up for it.
DRAFT_FORMAT = "q5_0"
# A pseudo-format: each tensor keeps the format that its file has.
STORED = "stored"


def vocabulary_format(weights_format: str) -> str:
    """The format for the embedding and the LM head, which lose too much at 4 or 5 bits for the little saved."""
    return "q8_0" if weights_format in ("q4_0", "q5_0") else weights_format


def packed_format(tensor: Tensor, weights_format: str) -> str:
    """The format in which a tensor runs. MXFP4 is always kept, since its model was trained in it."""
    return tensor.format if weights_format == STORED or tensor.format == "mxfp4" else weights_format


class Weights:
    """Hands out empty matrices while an architecture is recorded, and fills them all afterwards.

    A missing or misshapen tensor is thus reported before the slow part of loading begins.
    """

    def __init__(
        self,
        tensors: Tensors,
        kernel_path: str,
        weights_format: str,
        streamer: WeightStreamer | None = None,
        keeps_lm_head: bool = False,
    ) -> None:
        """With a `streamer`, only the small matrices are filled here, and the LM head if `keeps_lm_head` is set."""
        self._tensors = tensors
        self._kernel_path = kernel_path
        self._format = weights_format
        self._streamer, self._keeps_lm_head = streamer, keeps_lm_head
        self._sources: dict[Matrix, MatrixSource] = {}
        self._unfilled: list[Matrix] = []
        self._used: set[str] = set()
        self.ignored: set[str] = set()  # tensors that a file may have, but that the model never reads
        # A layer asks for the next one's router and experts too, to guess which experts to read.
        self._by_layer: dict[str, Matrix] = {}

    @property
    def is_streamed(self) -> bool:
        return self._streamer is not None

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def vector(self, name: str, *shape: int) -> list[float]:
        return self._take(name, *shape).vector()

    def array(self, name: str, *shape: int) -> Floats:
        return self._take(name, *shape).array().reshape(shape)

    def bound(self, name: str) -> float:
        """A single number which, unlike a weight, may be infinite."""
        ((_, values),) = self._take(name, 1).float_chunks()
        return float(values.item())

    def find(self, name: str) -> Tensor | None:
        return self._tensors.find(name)

    def first_tensor_of(self, matrix: Matrix) -> Tensor:
        return self._sources[matrix].tensors[0]

    def ids(self, name: str, count: int) -> NDArray[np.intp]:
        return self._tensors.ids(name, count)

    def ignore(self, *names: str) -> None:
        self.ignored.update(names)

    def experts(self, layers: Sequence[str], rows: int, columns: int) -> Matrix:
        """Stacks the same linear layer of every expert, for `Graph.expert_linear`."""
        if layers[0] not in self._by_layer:
            tensors = [self._take(f"{layer}.weight", rows, columns) for layer in layers]
            self._by_layer[layers[0]] = self._stack(tensors, self._format, "experts", -rows % ROW_PADDING)
        return self._by_layer[layers[0]]

    def head_slices(self, layer: str, heads: int, rows: int, columns: int) -> list[Tensor]:
        """Each head's matrix [rows, columns], from a tensor that stacks them in two dimensions or in three."""
        is_flat = (stored := self.find(name := f"{layer}.weight")) is not None and len(stored.shape) == 2
        tensor = self._take(name, *((heads * rows,) if is_flat else (heads, rows)), columns)
        return [tensor.slice_at(name, head, rows, columns) for head in range(heads)]

    def head_matrices(self, slices: Sequence[Tensor]) -> Matrix:
        """Stacks a matrix for each head, for `Graph.head_linear`. They are small, and stay in memory."""
        if not isinstance(first := slices[0], TransposedCopy):
            return self._stack(slices, self._format, None)
        # Transposing undoes a quantised tensor's blocks, and q8_0 then loses the least for its size.
        is_float = first.source.format in FLOAT_FORMATS
        return self._stack(slices, packed_format(first.source, self._format) if is_float else "q8_0", None)

    def expert_biases(self, layers: Sequence[str], rows: int) -> list[float]:
        padding = [0.0] * (-rows % ROW_PADDING)
        return [value for layer in layers for value in self.vector(f"{layer}.bias", rows) + padding]

    def fused_matrices(self, rows_by_layer: Mapping[str, int], columns: int) -> Iterator[tuple[Matrix, list[str]]]:
        """Fuses consecutive layers of one format and rotation into a matrix. Yields each with its layers' names."""
        tensors = {layer: self._take(f"{layer}.weight", rows, columns) for layer, rows in rows_by_layer.items()}
        kinds = {layer: (packed_format(tensor, self._format), tensor.rotation) for layer, tensor in tensors.items()}
        for _, run in itertools.groupby(tensors, kinds.get):
            layers = list(run)
            yield self._stack([tensors[layer] for layer in layers], self._format, "dense"), layers

    def unquantised_matrix(self, layer: str, rows: int, columns: int, first_row: int = 0) -> Matrix:
        """A matrix in its stored format and in memory, for one that is too small to be worth quantising."""
        if layer not in self._by_layer:
            tensor = self._take(f"{layer}.weight", rows, columns).row_range(first_row, rows)
            self._by_layer[layer] = self._stack([tensor], STORED, None)
        return self._by_layer[layer]

    def vocabulary_table(
        self,
        layer: str,
        rows: int,
        columns: int,
        order: NDArray[np.intp] | None = None,
        access: Access | None = "embedding",
    ) -> Matrix:
        """An embedding or an LM head. `order` lists the stored rows to take, if not all in their own order."""
        tensor = self._take(f"{layer}.weight", rows, columns)
        tensor = tensor if order is None else Reordered.of(tensor, order)
        return self._stack([tensor], vocabulary_format(self._format), access)

    def disk_table(self, shards: Sequence[str], columns: int) -> DiskTable:
        """An embedding that stays in its files, in its stored format. Its rows are those of these tensors, in turn."""
        tensors = [self._take(name, found.rows if (found := self.find(name)) else 1, columns) for name in shards]
        first, numbers = tensors[0], {}
        for tensor in tensors:
            if tensor.format != first.format or tensor.rotation or tensor.read_scales:
                raise ModelError(
                    f"{tensor.path} stores {tensor.name} as {tensor.format}, which is not supported for a table that "
                    "stays on disk. All of it must have one type, such as Q8_0, with no rotation or scale."
                )
        table = DiskTable(self._stack([first.row_range(0, 1)], STORED, None), first.format, first.row_bytes)
        for file in dict.fromkeys(tensor.file for tensor in tensors):
            with self._open(file) as opened, read_errors_as_model_errors():
                numbers[file] = table.add_file(
                    opened.fileno(), str(file.path).encode(errors="backslashreplace").decode()
                )
        for tensor in tensors:
            table.add_rows(numbers[tensor.file], tensor.offset, tensor.rows)
        return table

    def embedding_and_head(
        self, embedding: str, head: str, shape: tuple[int, int], is_tied: bool
    ) -> tuple[Matrix, Matrix]:
        """The embedding and the LM head. As in transformers, a distinct stored head overrides `is_tied`."""
        if is_tied and not self._tensors.differs(f"{head}.weight", f"{embedding}.weight"):
            self.ignore(f"{head}.weight")
            head = embedding
        streams_head = self.is_streamed and not self._keeps_lm_head
        lm_head = partial(self.vocabulary_table, head, *shape, access="dense" if streams_head else None)
        # A streamed embedding is read a few rows at a time, so it cannot share the chunks of a streamed LM head.
        if head == embedding and not streams_head:
            return (table := lm_head()), table
        return self.vocabulary_table(embedding, *shape), lm_head()

    def refuse_unused(self) -> None:
        self._tensors.refuse_unused(self._used | self.ignored)

    def fill(self, threads: int) -> None:
        executor, jobs = ThreadPoolExecutor(threads, initializer=numa_initializer()), self._fill_jobs()
        try:
            filled = executor.map(operator.call, jobs)
            for _ in tqdm(filled, "Loading", len(jobs), leave=False, disable=None, delay=0.5):
                pass
        finally:
            executor.shutdown(cancel_futures=True)
        self._tensors.require_unchanged()

    def fill_quietly(self) -> None:
        """Fills the matrices on the calling thread, with no progress bar."""
        numa_initializer()()
        for job in self._fill_jobs():
            job()
        self._tensors.require_unchanged()

    def _fill_jobs(self) -> list[Callable[[], None]]:
        scales: list[Callable[[], None]] = [
            partial(source.read_scales, matrix)
            for matrix, source in self._sources.items()
            if any(tensor.read_scales for tensor in source.tensors)
        ]
        return scales + [
            partial(source.fill, matrix, first, first + tensor.shape[0])
            for matrix in self._unfilled
            for source in [self._sources[matrix]]
            for first, tensor in zip(source.first_rows, source.tensors, strict=True)
        ]

    def _open(self, file: WeightsFile) -> AbstractContextManager[BinaryIO]:
        return file.versions.open(file.path)

    def _take(self, name: str, *shape: int) -> Tensor:
        self._used.add(name)
        return self._tensors.get(name, *shape)

    def _stack(self, tensors: Sequence[Tensor], weights_format: str, access: Access | None, padding: int = 0) -> Matrix:
        """A matrix of these tensors' rows. With an `access` of None, it is never streamed."""
        source = MatrixSource(tensors, packed_format(tensors[0], weights_format), padding)
        if self._streamer:
            matrix = self._streamer.new_matrix(source, access)
        else:
            matrix = Matrix(self._kernel_path, source.packed_as, source.rows, source.columns)
        if not (self._streamer and access):
            self._unfilled.append(matrix)
        if source.packed_as in _CODEBOOK_FORMATS:
            from forecheck.checkpoints.gguf.tensors import codebook  # Late, to spare importing `gguf`.

            matrix.set_codebook(codebook(source.packed_as))
        if rotation := tensors[0].rotation:
            matrix.set_rotation(rotation.size, rotation.signs, rotation.order)
        self._sources[matrix] = source
        return matrix
