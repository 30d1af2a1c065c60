"""Streams the weights of a model that is larger than its memory budget.

The core's `WeightCache` decides which chunks of the matrices stay in memory, and which to read next. The threads here
read them, with the same code and the same checks as any other load.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from forecheck import _core
from forecheck.checkpoints.tensors import Tensors
from forecheck.errors import ModelError
from forecheck.models.packing import MatrixSource, numa_initializer

# How a pass reads a matrix: all of it, the rows of its tokens, or some of its experts.
Access = Literal["dense", "embedding", "experts"]

_TIMEOUT_SECONDS, _CLOSING_SECONDS = 60, 2
# A reader also packs what it has read, so it takes more readers than cores to keep a disk busy.
_EXTRA_READERS, _MAX_READERS = 2, 16
# A dense chunk is as large as the read-ahead allows, up to a size that spans a huge page or two.
_MIN_CHUNKS_AHEAD, _MAX_CHUNK_BYTES = 8, 4 << 20
_MEASURED_CHUNKS = 32


class _Chunk(NamedTuple):
    matrix: _core.Matrix
    source: MatrixSource
    first_row: int
    end_row: int


class WeightStreamer:
    """Makes one model's streamed matrices, and fills their chunks whenever the core asks for them."""

    def __init__(self, kernel_path: str, read_ahead_bytes: int) -> None:
        self.cache = _core.WeightCache(read_ahead_bytes, _TIMEOUT_SECONDS)
        self.bytes_by_access: dict[Access, int] = {"dense": 0, "embedding": 0, "experts": 0}
        self.fixed_bytes = 0  # of the matrices that always stay in memory
        self._kernel_path = kernel_path
        self._chunk_bytes = min(read_ahead_bytes / _MIN_CHUNKS_AHEAD, _MAX_CHUNK_BYTES)
        self._chunks: list[_Chunk] = []  # by the cache's numbers
        self._dense_chunks: list[int] = []
        self._readers: list[threading.Thread] = []

    def new_matrix(self, source: MatrixSource, access: Access | None) -> _core.Matrix:
        """With an `access` of None the matrix stays in memory, and the caller fills it."""
        shape = self._kernel_path, source.packed_as, source.rows, source.columns
        size, chunk_rows = _core.packed_bytes(*shape), source.row_unit
        if access is None:
            self.fixed_bytes += size
            return _core.Matrix(*shape)
        if access == "experts":
            chunk_rows = source.rows // len(source.tensors)
        elif access == "dense":
            chunk_rows *= math.ceil(source.rows / math.ceil(size / self._chunk_bytes) / chunk_rows)
        matrix = _core.Matrix(*shape, self.cache, chunk_rows, access == "dense")
        self._chunks += (
            _Chunk(matrix, source, first, first + chunk_rows) for first in range(0, source.rows, chunk_rows)
        )
        if access == "dense":
            self._dense_chunks += range(matrix.first_chunk, len(self._chunks))
        self.bytes_by_access[access] += size
        return matrix

    def start(self, tensors: Tensors, threads: int) -> None:
        for file in tensors.files:
            file.open_for_streaming()
        read_chunks = partial(self._read_chunks, numa_initializer())
        for _ in range(min(threads + _EXTRA_READERS, _MAX_READERS)):
            reader = threading.Thread(target=read_chunks, name="forecheck-reader", daemon=True)
            reader.start()
            self._readers.append(reader)

    def close(self) -> None:
        """Ends the readers, which hold the weights. One that is stuck on a dead disk is not waited for."""
        self.cache.close()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for reader in set(self._readers) - {threading.current_thread()}:
            reader.join(max(0, deadline - time.monotonic()))

    def measure_rate(self) -> float:
        """Loads some chunks, and returns how many packed bytes arrived in a second."""
        started, before = time.perf_counter(), self.cache.stats().read_bytes
        with read_errors_as_model_errors():
            self.cache.load(self._dense_chunks[-_MEASURED_CHUNKS:])
        return (self.cache.stats().read_bytes - before) / (time.perf_counter() - started)

    def _read_chunks(self, initialize_thread: Callable[[], object]) -> None:
        initialize_thread()
        while (number := self.cache.next_read()) is not None:
            matrix, source, first_row, end_row = self._chunks[number]
            try:
                source.fill(matrix, first_row, end_row)
                error = ""
            except Exception as cause:  # The pass that needs this chunk raises it.
                error = str(cause) if isinstance(cause, ModelError) else f"Reading the weights failed with {cause!r}."
            self.cache.finish_read(number, error.encode(errors="backslashreplace").decode())


@contextlib.contextmanager
def read_errors_as_model_errors() -> Iterator[None]:
    try:
        yield
    except _core.ReadError as error:
        raise ModelError(str(error)) from None
