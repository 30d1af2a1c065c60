"""Turns a checkpoint's tensors into packed matrices."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from forecheck.backends.native._core import Matrix
from forecheck.checkpoints.config import ModelConfig
from forecheck.checkpoints.tensors import Tensor, Tensors
from forecheck.errors import ModelError

FORMATS = ("q8_0", "q4_0", "bf16", "f16", "f32")


def vocabulary_format(weights_format: str) -> str:
    """The embedding and the head lose too much at 4 bits, for the little that it saves."""
    return "q8_0" if weights_format == "q4_0" else weights_format


class Weights:
    """Hands out empty matrices while an architecture is recorded, and fills them all afterwards.

    So a missing or misshapen tensor is found before any time is spent.
    """

    def __init__(self, tensors: Tensors, kernel_path: str, weights_format: str) -> None:
        self._tensors = tensors
        self._kernel_path = kernel_path
        self._format = weights_format
        self._unfilled: list[tuple[Matrix, int, Tensor]] = []
        self._used: set[str] = set()

    def vector(self, name: str, width: int) -> list[float]:
        return self._take(name, width).vector()

    def matrix(self, rows_by_name: Mapping[str, int], columns: int) -> Matrix:
        """The named tensors stacked into one matrix, so that one product serves them all."""
        return self._stack(rows_by_name, columns, self._format)

    def embedding_and_head(self, embedding: str, head: str, config: ModelConfig) -> tuple[Matrix, Matrix]:
        """As in transformers, a stored head of its own overrules a config that says that the two are tied."""
        packed_as = vocabulary_format(self._format)
        table = self._stack({embedding: config.vocab_size}, config.hidden_size, packed_as)
        if config.tied_head and not self._tensors.differs(f"{head}.weight", f"{embedding}.weight"):
            self._used.add(f"{head}.weight")
            return table, table
        return table, self._stack({head: config.vocab_size}, config.hidden_size, packed_as)

    def fill(self, threads: int) -> None:
        self._tensors.refuse_others(self._used)
        executor = ThreadPoolExecutor(threads)
        try:
            filled = executor.map(lambda job: self._fill_one(*job), self._unfilled)
            for _ in tqdm(filled, "Loading", len(self._unfilled), leave=False, disable=None, delay=0.5):
                pass
        finally:
            executor.shutdown(cancel_futures=True)

    def _take(self, name: str, *shape: int) -> Tensor:
        self._used.add(f"{name}.weight")
        return self._tensors.get(f"{name}.weight", *shape)

    def _stack(self, rows_by_name: Mapping[str, int], columns: int, weights_format: str) -> Matrix:
        tensors = [self._take(name, rows, columns) for name, rows in rows_by_name.items()]
        matrix = Matrix(self._kernel_path, weights_format, sum(rows_by_name.values()), columns)
        first_row = 0
        for tensor in tensors:
            self._unfilled.append((matrix, first_row, tensor))
            first_row += tensor.shape[0]
        return matrix

    def _fill_one(self, matrix: Matrix, first_row: int, tensor: Tensor) -> None:
        for offset, rows in tensor.chunks():
            if not matrix.fill(first_row + offset, rows, tensor.format):
                raise ModelError(
                    f"In {tensor.path}, {tensor.name} holds NaN, infinity or a value too large for "
                    f"{self._format}. The file is probably corrupt: download or copy it again."
                )
